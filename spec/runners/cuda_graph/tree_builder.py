"""Growing trees on the device, a depth to a draft pass, straight after the step that they follow."""

from dataclasses import replace

import torch
from torch import Tensor

from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers
from draftwood.spec.runners.cuda_graph.packed_buffer import PackedBuffer
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.spec.speculation.drafter import Commit, Observer
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Batch, slots_of, upload
from draftwood.verify_kernels.graph_kernels import Beam

GUESSES = 12  # for each node expanded, and kept at each depth
DEEPEST = 12


class DeviceTreeBuilder(Observer):
    def __init__(
        self, model: DraftModel, inputs: InputBuffers, width: int, beside: "DeviceTreeBuilder | None" = None
    ) -> None:
        """One `beside` another builds for other steps in flight. The first stands for both in the `DrafterSet`."""
        assert model.kernels.graphs
        self.listed: DeviceTreeBuilder = beside or self
        self.model, self.kernels, self.name, self.aux_layers = model, model.kernels.graphs, model.name, model.aux_layers
        self.inputs, self.width = inputs, min(width, GUESSES)
        self.depths = min(DEEPEST, (MAX_TREE_ROWS - 1) // self.width + 1, model.max_depth)
        on, batch_size, device = inputs.device, len(inputs.pages), inputs.pages.device
        shape = (batch_size, self.depths, GUESSES if width > 1 else 1)
        ints = dict.fromkeys(("tokens", "names", "parents"), shape)
        self.guesses = PackedBuffer(device, ints, dict.fromkeys(("path_prob", "confidence"), shape))
        self.tokens: Tensor = beside.tokens if beside else upload(model.vocabulary.tokens, device)  # of each logit
        branches, parent_rows, *self.columns = (inputs.pages.new_zeros(batch_size * self.width) for _ in range(7))
        self.beam = Beam(
            *(inputs.next_roots, inputs.next_tokens, on.capacity, on.draws, on.calibration_table, self.tokens),
            *(branches.view(batch_size, -1), parent_rows),
            **vars(self.guesses.device),
        )
        self.row_starts = {count: count * torch.arange(batch_size + 1, device=device) for count in (1, self.width)}
        # What the passes at even and at odd depths start from. A pass may return its own input, changed.
        self.features = [torch.zeros(batch_size * self.width, model.feature_size, device=device) for _ in range(2)]

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        """The newest tokens reach the vocabulary a step late, since the passes after them are queued already."""
        if replaced := self.model.vocabulary.follow([commit.sequence for commit in commits]):
            self.tokens.index_copy_(0, *upload([list(replaced), list(replaced.values())], self.tokens.device))

    def release(self, sequence: Sequence) -> None:
        self.model.vocabulary.release(sequence)

    def follow(self, batch_size: int, rows: int, states: list[Tensor]) -> None:
        """The kept rows form a chain. The others stand in for their root, and store nothing."""
        on, batch, shift = self.inputs.device, self.inputs.batch(batch_size, rows), self.model.key_shift
        kept = on.kept[:rows] > 0
        keys = torch.where(kept, batch.positions, batch.trunks) + shift
        slots = torch.where(kept, slots_of(batch.pages, on.owners[:rows], keys), -1)
        chains = replace(batch, trunks=keys, branches=torch.ones_like(keys), positions=keys, slots=slots)
        features = self.model.follow(states, None, on.drawn[:rows].clamp(min=0) if shift else on.tokens[:rows], chains)
        self.features[0][:batch_size] = features[on.ends[:batch_size].clamp(max=rows - 1)]

    def deepen(self, batch_size: int, depth: int) -> None:
        """Expand the nodes at this depth, the root's being 0."""
        count, pages, model = self.width if depth else 1, self.inputs.pages[:batch_size], self.model
        tokens, trunks, branches, positions, slots = (column[: batch_size * count] for column in self.columns)
        starts = self.row_starts[count][: batch_size + 1]
        batch = Batch(trunks, branches, positions, slots, starts, pages, count, self.inputs.most_keys)
        self.kernels.open_level(self.beam, depth, tokens, batch, model.root_keys)
        features, logits = model.guess(self.features[depth % 2][: len(tokens)], tokens, batch, depth)
        logprobs, columns = self.kernels.top_logprobs(logits, GUESSES)
        self.kernels.close_level(self.beam, depth, logprobs, columns, batch)
        parents = self.beam.parent_rows[: batch_size * self.width]
        torch.index_select(features, 0, parents, out=self.features[1 - depth % 2][: len(parents)])
