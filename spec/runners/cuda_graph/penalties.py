"""Each sequence's history for penalties. It stays on the device, and a step sends only the tokens that are new."""

from collections.abc import Collection

import torch
from torch import Tensor

from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.triton.device import DeviceProperties, upload
from draftwood.verify_kernels.triton.penalties import penalize

SEEN, COUNT, BIAS = range(3)


def has_history(sequence: Sequence) -> bool:
    how = sequence.sampler.sampling
    return bool(how.repetition_penalty != 1 or how.frequency_penalty or how.presence_penalty or how.logit_bias)


class Penalties:
    def __init__(self, gpu: DeviceProperties, inputs: InputBuffers, vocab: int) -> None:
        self.gpu, self.inputs, self.vocab, self.device = gpu, inputs, vocab, inputs.block.device
        self.history = torch.zeros(1, 3, vocab, device=self.device)  # slot 0 stays blank, for those that have none
        self.slots: dict[Sequence, int] = {}
        self.counted: dict[Sequence, int] = {}  # how many of its tokens its slot has

    def apply(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """A new tensor, since logprobs come from the model's own logits."""
        self.update(dict.fromkeys(filter(has_history, sequences)))
        settings = (sequence.sampler.sampling for sequence in sequences)
        penalties = [(how.repetition_penalty, how.frequency_penalty, how.presence_penalty) for how in settings]
        slots, on = [self.slots.get(sequence, 0) for sequence in sequences], self.inputs.device
        tables = upload(slots or [0], self.device), upload(penalties or [(1, 0, 0)], self.device, torch.float32)
        columns = on.draw_rows, on.owners, on.tokens, on.branches, on.row_starts
        return penalize(self.gpu, logits, self.history, *tables, *columns)

    def update(self, sequences: Collection[Sequence]) -> None:
        for gone in self.slots.keys() - sequences:
            del self.slots[gone], self.counted[gone]
        if len(sequences) >= len(self.history):
            self.history = torch.cat([self.history, self.history.new_zeros(len(sequences), 3, self.vocab)])
        free = set(range(1, len(self.history))) - set(self.slots.values())
        places, values = list[int](), list[float]()

        def add(slot: int, table: int, tokens: Collection[int], amounts: Collection[float] = ()) -> None:
            places.extend((slot * 3 + table) * self.vocab + token for token in tokens)
            values.extend(amounts or [1.0] * len(tokens))

        for sequence in sequences:
            if sequence not in self.slots:
                slot, bias = free.pop(), sequence.sampler.sampling.logit_bias
                self.slots[sequence], self.counted[sequence] = slot, len(sequence.request.prompt)
                self.history[slot].zero_()
                add(slot, SEEN, sequence.sampler.seen)
                add(slot, BIAS, bias, bias.values())
            add(self.slots[sequence], COUNT, sequence.tokens[self.counted[sequence] :])
            self.counted[sequence] = len(sequence.tokens)
        if places:
            self.history.view(-1).index_add_(0, upload(places, self.device), upload(values, self.device, torch.float32))
