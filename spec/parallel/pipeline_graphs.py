"""The first pipeline stage under the CUDA-graph runner. Each step in flight has buffers and graphs of its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftwood.spec.parallel.pipeline import PipelineModel
from draftwood.spec.parallel.stage import Activations
from draftwood.spec.runners.base import RunnerOutput
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers, Shape
from draftwood.spec.runners.cuda_graph.runner import GraphRunner
from draftwood.spec.runners.cuda_graph.tree_builder import DeviceTreeBuilder
from draftwood.spec.scheduling.scheduler import Plan
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.verify_kernels.batch import Batch


class FirstStageGraphs(GraphedModel):
    model: PipelineModel

    def __init__(self, model: PipelineModel, inputs: InputBuffers, tree_builder: DeviceTreeBuilder | None) -> None:
        super().__init__(model, inputs, tree_builder)
        self.slot = model.open_graphs(*inputs.sizes)
        self.embedded = torch.zeros_like(self.hidden) if model.stage.model.reads_embedding else None
        self.reply: Callable[[], Activations] | None = None

    def forward(self, shape: Shape, aux_layers: frozenset[int]) -> None:
        self.collect()
        super().forward(shape, aux_layers)
        rows, inputs = shape.rows, self.inputs
        self.model.stage.set_aside(self.slot, inputs.batch(shape.batch_size, inputs.spare_row), rows)
        carried = Activations(self.hidden[:rows], {} if self.embedded is None else {0: self.embedded[:rows]})
        tables = inputs.block, inputs.pages[: shape.batch_size]
        self.reply = self.model.send("replay", self.slot, shape, aux_layers, *tables, carried=carried)

    def collect(self) -> None:
        if self.reply:
            later, self.reply = self.reply(), None
            self.hidden[: len(later.residual)] = later.residual
            for layer, state in (later.aux_states | {self.model.architecture.layers: later.residual}).items():
                if layer in self.states:
                    self.states[layer][: len(state)] = state
            self.model.stage.restore(self.slot)

    def accept(self, shape: Shape) -> None:
        self.collect()
        super().accept(shape)
        self.share_paths(shape.batch_size)

    def accept_logits(self, batch_size: int, logits: Tensor) -> Tensor:
        tokens = super().accept_logits(batch_size, logits)
        self.share_paths(batch_size)
        return tokens

    def share_paths(self, batch_size: int) -> None:
        """They are copies, since they travel only with the next pass."""
        on = self.inputs.device
        self.model.order("keep_paths", self.slot, self.moves[:, :batch_size].clone(), on.branches[on.ends[:batch_size]])

    def _commit_states(self, batch: Batch, paths: Tensor) -> None:
        self.model.stage.model.commit_states(batch, paths)

    def _forward(self, batch_size: int, rows: int, aux_layers: frozenset[int]) -> None:
        tokens, batch = self.inputs.device.tokens[:rows], self.inputs.batch(batch_size, rows)
        own = self.model.run_first(tokens, batch, aux_layers, self.lora_ids(slice(rows)))
        self.hidden[:rows] = own.residual
        if self.embedded is not None:
            self.embedded[:rows] = own.aux_states[0]
        for layer in aux_layers & own.aux_states.keys():
            self.states[layer][:rows] = own.aux_states[layer]


class PipelineGraphRunner:
    """A runner for each step in flight. They share the model, the draft and the controller."""

    def __init__(self, runners: list[GraphRunner]) -> None:
        self.runners, self.max_in_flight = runners, len(runners)
        self.model, self.controller = runners[0].model, runners[0].controller
        for runner in runners:
            runner.processors = runners[0].processors  # they hold each request's counts

    def execute(self, plan: Plan) -> Callable[[], RunnerOutput]:
        """The runner that ran most of these sequences last has the draft's guesses for them."""
        idle = (runner for runner in self.runners if not runner.latest or runner.latest.finished)
        chosen = max(idle, key=lambda runner: len(runner.last_indices.keys() & plan.decoding.keys()))
        for runner in self.runners:
            if runner is not chosen and runner.drafts and not runner.last_indices.keys().isdisjoint(plan.decoding):
                runner.drafts = None  # they would be out of date when those came back
        return chosen.execute(plan)

    def plans_ahead(self) -> bool:
        return False

    def set_draft(self, draft: DraftModel) -> None:
        first, *others = self.runners
        first.set_draft(draft)
        for runner in others:
            runner.set_draft(draft, beside=first.tree_builder)
