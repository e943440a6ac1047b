"""A pipeline stage after the first, under the CUDA-graph runner. The messages go between its graphs."""

import torch
from torch import Tensor

from draftwood.spec.parallel.stage import Activations, Stage
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers, Shape


class LaterStageGraphs(GraphedModel):
    """The buffers and graphs for one of the steps in flight."""

    def __init__(self, stage: Stage, slot: int, batch_size: int, rows: int, max_len: int) -> None:
        super().__init__(stage.model, InputBuffers(stage.model.kernels.device, batch_size, rows, max_len), None)
        self.stage, self.slot = stage, slot
        self.embedded = torch.zeros_like(self.hidden) if stage.model.reads_embedding else None

    def replay(
        self, shape: Shape, aux_layers: frozenset[int], block: Tensor, pages: Tensor, carried: Activations
    ) -> Activations:
        rows, own = shape.rows, frozenset(layer for layer in aux_layers if layer in self.stage.layers)
        self.inputs.block.copy_(block)
        self.inputs.pages[: len(pages)], self.hidden[:rows] = pages, carried.residual
        if self.embedded is not None:
            self.embedded[:rows] = carried.aux_states[0]
        self.forward(shape, own)
        self.stage.set_aside(self.slot, self.inputs.batch(shape.batch_size, self.inputs.spare_row), rows)
        return Activations(self.hidden[:rows], carried.aux_states | {layer: self.states[layer][:rows] for layer in own})

    def keep_paths(self, moves: Tensor, paths: Tensor) -> None:
        for cache in self.caches:
            self.kernels.move_paths(cache, *moves)
        self.model.commit_states(self.stage.restore(self.slot), paths)

    def _forward(self, batch_size: int, rows: int, aux_layers: frozenset[int]) -> None:
        carried = Activations(self.hidden[:rows], {} if self.embedded is None else {0: self.embedded[:rows]})
        tokens, batch = self.inputs.device.tokens[:rows], self.inputs.batch(batch_size, rows)
        self.stage.run(tokens, batch, aux_layers, self.lora_ids(slice(rows)), carried)
        for layer in aux_layers:
            self.states[layer][:rows] = carried.aux_states[layer]
