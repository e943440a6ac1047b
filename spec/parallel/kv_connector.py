"""An engine that also exports and imports prompts.

A handover is just a way to fill the prefix cache. So the request that follows it is an ordinary one, which gives the
same text whether the pages came, came in part or never came, and the engine's step knows nothing of it.
"""

import torch

from draftwood.spec.engine import Engine
from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.outputs import Output, Step
from draftwood.spec.parallel.kv_transfer import Export, Exported, Import, KVPayload, PageData
from draftwood.spec.parallel.leader import MirroredCache
from draftwood.spec.parallel.page_data import read_pages, write_pages
from draftwood.spec.parallel.pipeline import PipelineModel
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.batch import PAGE_TOKENS


class KVConnector:
    def __init__(self, engine: Engine) -> None:
        if engine.model.recurrences:
            raise UserError(f"{engine.model.checkpoint.name} has recurrent layers, so it cannot run in a cluster")
        self.engine, self.pool, self.grammars = engine, engine.pool, engine.grammars
        self.exports: dict[str, Export] = {}
        self.receipts: list[Output] = []

    @property
    def info(self) -> ModelInfo:
        return self.engine.info

    @property
    def layout(self) -> str:
        """It may change when the draft is replaced."""
        shapes = [(cache.data.dtype, len(cache.data), *cache.data.shape[2:]) for cache in self.engine.caches]
        return repr((self.info.backend, self.engine.config.tensor_parallel_size, self.engine.model.stages, shapes))

    @property
    def idle(self) -> bool:
        return self.engine.idle and not self.receipts

    def add(self, request: Request) -> None:
        if isinstance(request, Import):
            self.receipts.append(Output(request.id, finish="stop", cached_tokens=self.unpack(request)))
            return
        self.engine.add(request)
        if isinstance(request, Export):
            self.exports[request.id] = request

    def abort(self, request_id: str) -> None:
        self.exports.pop(request_id, None)
        self.engine.abort(request_id)

    def step(self) -> Step:
        step = self.engine.step()
        for at, output in enumerate(step.outputs):
            if output.finish and (request := self.exports.pop(output.request_id, None)):
                # Its pages are idle now, and stay as they are until the next step plans.
                step.outputs[at] = Exported(**vars(output), payload=self.pack(request))
        step.stats.transferred_tokens = sum(receipt.cached_tokens for receipt in self.receipts)
        step.outputs += self.receipts
        self.receipts = []
        return step

    def layout_of(self, request: Request) -> str:
        return self.layout + (self.info.loras[request.lora].digest if request.lora else "")

    @torch.inference_mode()
    def pack(self, request: Export) -> KVPayload:
        pages, parts = self.pool.known_pages(Sequence(request, self.info)), list[PageData]()
        for cache in self.engine.caches:
            parts.append(read_pages(cache, pages))
            if isinstance(cache, MirroredCache):
                cache.ranks.order("read", pages)
                parts += [channel.receive() for channel in cache.ranks.channels]
        if isinstance(model := self.engine.model, PipelineModel):
            parts += model.read_later_pages(pages)
        return KVPayload(self.layout_of(request), parts)

    @torch.inference_mode()
    def unpack(self, request: Import) -> int:
        if request.payload.layout != self.layout_of(request):
            raise RequestError("the pages come from an engine with another KV layout, or other weights for the adapter")
        sequence, count = Sequence(request, self.info), request.payload.parts[0].shape[1]
        self.pool.share(sequence, self.pool.known_pages(sequence))
        known = len(sequence.pages)
        if known < count and self.pool.grow(sequence, count):
            pages, parts = sequence.pages[known:], (part[:, known:] for part in request.payload.parts)
            for cache in self.engine.caches:
                write_pages(cache, pages, next(parts))
                for channel in cache.ranks.channels if isinstance(cache, MirroredCache) else []:
                    channel.send(("write", (pages, next(parts))))
            if isinstance(model := self.engine.model, PipelineModel):
                model.write_later_pages(pages, list(parts))
            sequence.computed = count * PAGE_TOKENS
            self.pool.publish(sequence, known * PAGE_TOKENS)
        added = len(sequence.pages) - known
        self.pool.shrink(sequence, 0)
        return added * PAGE_TOKENS
