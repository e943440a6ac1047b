"""The runner that launches each kernel as it comes, and grows and walks the trees on the host."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from draftwood.spec.errors import RequestError
from draftwood.spec.models.model import Model, PassResult
from draftwood.spec.outputs import Output
from draftwood.spec.runners.base import Result, RunnerOutput, chunk_result, emit, roots_of, timed, tree_result
from draftwood.spec.sampling.logits_processors import LogitsProcessors, LogitsRows, process
from draftwood.spec.sampling.sampler import Sampler, score
from draftwood.spec.scheduling.scheduler import Chunk, Plan
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.spec.speculation.drafter import RECYCLED_TOKENS, RankedTree
from draftwood.spec.speculation.model_drafter import ModelDrafter
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import Batch, Rows, slot_of
from draftwood.verify_kernels.interface import Pick

Collect = Callable[[], tuple[Batch, PassResult, Tensor]]


class EagerRunner:
    """In a step, the trees' rows come first."""

    def __init__(self, model: Model, controller: Controller, draft: DraftModel | None = None) -> None:
        self.model, self.kernels, self.controller = model, model.kernels, controller
        self.processors = LogitsProcessors(model.kernels, model.architecture.vocab_size)
        self.max_in_flight = model.stages  # it can take any number, but one process gains nothing from more
        self.drafter: ModelDrafter | None = None
        if draft:
            self.set_draft(draft)

    def execute(self, plan: Plan) -> Callable[[], RunnerOutput]:
        stage_s: dict[str, float] = {}
        with timed(stage_s, "draft"):
            self.controller.draft(trees := roots_of(plan, self.model), plan.prompt_rows)
        with timed(stage_s, "forward"):
            collect = self.start_forward(trees, plan.chunks)
        return partial(self.verify, trees, plan.chunks, collect, stage_s)

    def plans_ahead(self) -> bool:
        return False

    def verify(
        self, trees: list[Tree], chunks: list[Chunk], collect: Collect, stage_s: dict[str, float]
    ) -> RunnerOutput:
        with timed(stage_s, "forward"):
            batch, (hidden, aux_states, unseen_s), logits = collect()
        if self.max_in_flight > 1:  # a draft that came in mid-pass may read other layers, and guesses ill for a step
            aux_states = dict.fromkeys(self.controller.drafter_set.aux_layers, hidden) | aux_states
        with timed(stage_s, "accept"):
            results = self.accept(trees, chunks, hidden, logits)
        if any(tree.recycles for tree in trees):
            with timed(stage_s, "draft"):
                self.recycle(trees, logits)
        with timed(stage_s, "commit"):
            self.commit(batch, results)
        return RunnerOutput(results, aux_states, len(hidden), stage_s["forward"] + unseen_s, stage_s)

    def start_forward(self, trees: list[Tree], chunks: list[Chunk]) -> Collect:
        """The logits are for the trees' rows, and then for the last row of each chunk that ends a prompt."""
        tokens = [node.token for tree in trees for node in tree.nodes]
        rows, sampled_at = [tree.rows() for tree in trees], list(range(len(tokens)))
        lora_ids = [tree.sequence.lora_id for tree in trees for _ in tree.nodes]
        for sequence, count in chunks:
            lora_ids += [sequence.lora_id] * count
            tokens += sequence.tokens[sequence.computed : sequence.computed + count]
            rows.append(Rows.chain(sequence.pages, sequence.computed, count, sequence.state_slot))
            sampled_at += [len(tokens) - 1] * (count == sequence.pending)
        batch = Batch.of(rows, self.kernels.device)
        started = self.model.start(tokens, batch, self.controller.drafter_set.aux_layers, lora_ids)

        def collect() -> tuple[Batch, PassResult, Tensor]:
            hidden = (result := started()).hidden
            logits = hidden[:0]
            if sampled_at:
                sampled = self.kernels.gather(Pick(hidden, sampled_at)) if chunks else hidden
                logits = self.model.lm_head(sampled, [lora_ids[row] for row in sampled_at])
            self.kernels.synchronize()
            return batch, result, logits

        return collect

    def accept(self, trees: list[Tree], chunks: list[Chunk], hidden: Tensor, logits: Tensor) -> list[Result]:
        results, row = [], 0
        for tree in trees:
            output = tree.sequence.new_output()
            results.append(tree_result(self.walk(tree, logits[row : row + len(tree.nodes)], output), row, output))
            row += len(tree.nodes)
        logits_row = row
        for chunk in chunks:
            sample = partial(self.sample_first, chunk.sequence, logits[logits_row : logits_row + 1])
            results.append(result := chunk_result(self.model, chunk, row, hidden, sample))
            row, logits_row = row + chunk.size, logits_row + (result.output is not None)
        return results

    def sample_first(self, sequence: Sequence, logits: Tensor, output: Output) -> None:
        self.walk(tree := Tree(sequence), logits, output)
        tree.dispose()

    def walk(self, tree: Tree, logits: Tensor, output: Output) -> list[Node]:
        """Draw at each node as plain decoding would, and go on while a verified child holds the token.

        The tree only decides how far the walk gets, never what is drawn, so the output is exact for any tree.
        `logits` is [nodes, vocabulary]. Returns the nodes drawn at, from the root.
        """
        sequence, path = tree.sequence, [tree.root]
        while True:
            row = path[-1].row
            try:
                token = self.draw(sequence.sampler, logits[row])
            except (RequestError, FloatingPointError) as error:
                output.finish, output.error = "error", str(error)
                return path
            if (alternatives := sequence.request.logprobs) is not None:
                output.logprobs += score(logits[row : row + 1], [token], alternatives, self.kernels)
            child = path[-1].children.get(token)
            child = child if child and child.row >= 0 else None
            emit(sequence, token, child, output)
            if output.finish or not child:
                return path
            path.append(child)

    def draw(self, sampler: Sampler, logits: Tensor) -> int:
        if processors := self.processors.needed_by([sampler]):
            [logits] = process(processors, logits[None], rows := LogitsRows.next_token(sampler, logits.device))
            if rows.failures:
                raise RequestError(rows.failures[0])
        return sampler.choose(logits, self.kernels)

    def recycle(self, trees: list[Tree], logits: Tensor) -> None:
        ranked, starts = [], list(accumulate((len(tree.nodes) for tree in trees), initial=0))
        best = self.kernels.rank(logits[: starts[-1]], RECYCLED_TOKENS, totals=False)
        for tree, rows in zip(trees, map(slice, starts, starts[1:]), strict=True):
            if tree.recycles:
                nodes = [node.token for node in tree.nodes], tree.branches
                ranked.append(RankedTree(tree.sequence, tree.position, *nodes, best.tokens[rows], best.logits[rows]))
        self.controller.drafter_set.recycle(ranked)

    def commit(self, batch: Batch, results: list[Result]) -> None:
        """A node's keys were written at its row. Move them to its depth."""
        sources, targets = [], []
        for (sequence, position, _), _, path in results:
            for node in path:
                if node.row != node.depth:
                    sources.append(slot_of(sequence.pages, position + node.row))
                    targets.append(slot_of(sequence.pages, position + node.depth))
        if sources:
            self.model.move_keys(sources, targets)
        if self.model.recurrences and any(len(result.path) > 1 for result in results):
            branches = [path[0].tree.branches[path[-1].row] if path else 1 for _, _, path in results]
            paths = torch.from_numpy(np.array(branches, np.uint64).view(np.int64))
            self.model.commit_states(batch, paths.to(self.kernels.device))

    def set_draft(self, draft: DraftModel) -> None:
        old, self.drafter = self.drafter, ModelDrafter(draft, self.controller.width)
        self.controller.drafter_set.replace(old, self.drafter)
        self.controller.pauses.forget()
