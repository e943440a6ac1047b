"""The drafters that run a model, in the form that CUDA graphs can replay: no Python between one pass and the next."""

from dataclasses import replace

from torch import Tensor

from draftwood.drafts.draft_model import ModelDrafter
from draftwood.drafts.eagle3.drafter import Eagle3Drafter
from draftwood.spec.models.model import Model
from draftwood.spec.runners.cuda_graph.tree_builder import GUESSES, Verified
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Observer
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Batch
from draftwood.verify_kernels.triton.backend import TritonKernels
from draftwood.verify_kernels.triton.cache import TritonCache
from draftwood.verify_kernels.triton.device import upload
from draftwood.verify_kernels.triton.sampling import foresee


class OnDevice(Observer):
    max_depth = MAX_TREE_ROWS

    def __init__(self, target: Model, tokens: list[int]) -> None:
        assert isinstance(target.kernels, TritonKernels)
        self.gpu = target.kernels.gpu
        self.tokens = upload(tokens, target.kernels.device)  # of each logit

    def proposals(self, logits: Tensor, batch: Batch, draws: Tensor) -> tuple[Tensor, Tensor]:
        """`make_proposals`, for tensors."""
        values, columns = logits.log_softmax(1).topk(GUESSES)
        tokens = self.tokens[columns]
        scores = values + foresee(self.gpu, tokens, draws, batch)
        return tokens, scores.softmax(1) * values.exp().sum(1, keepdim=True)


class DeviceEagle3Drafter(OnDevice):
    name = "head"

    def __init__(self, drafter: Eagle3Drafter, target: Model) -> None:
        self.model, self.aux_layers = drafter.model, drafter.aux_layers
        self.feature_size = self.model.config.hidden_size
        self.vocabulary = self.model.vocabulary
        self.known: set[Sequence] = set()  # whose earlier tokens the vocabulary has seen, cached ones too
        super().__init__(target, self.vocabulary.tokens)
        if self.vocabulary.recent:  # indexing the device's copy with a list would wait for the device
            self.vocabulary.weight = self.model.output_rows

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        """The newest tokens reach the vocabulary a step late, since the passes after them are queued already."""
        met = (s.tokens[start if s in self.known else 0 : start + len(rows) + 1] for s, start, rows in commits)
        if replaced := self.vocabulary.include(token for tokens in met for token in tokens):
            self.tokens.index_copy_(0, *upload([list(replaced), list(replaced.values())], self.tokens.device))
        self.known.update(commit.sequence for commit in commits)

    def release(self, sequence: Sequence) -> None:
        self.known.discard(sequence)

    def follow(self, step: Verified) -> Tensor:
        features = self.model.features([step.states[layer] for layer in self.aux_layers])
        following = replace(step.batch, positions=step.batch.positions + 1, slots=step.drawn_slots)
        self.model.remember(features, step.drawn, following)
        return features

    def guess(self, features: Tensor, tokens: Tensor, batch: Batch, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features, logits = self.model(features, tokens, batch)
        return features, *self.proposals(logits, batch, draws)


class DeviceModelDrafter(OnDevice):
    """It computes the same rows as the target and keeps the same paths, so it is never behind."""

    name = "model"
    feature_size = 1  # unused: all that it knows is in its keys

    def __init__(self, drafter: ModelDrafter, target: Model) -> None:
        super().__init__(target, list(range(drafter.vocab_size)))
        self.model, self.max_depth = drafter.model, min(drafter.max_depth, MAX_TREE_ROWS)

    def hidden(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.model(tokens.clamp(max=len(self.tokens) - 1), batch)[0]

    def follow(self, step: Verified) -> Tensor:
        assert isinstance(self.model.cache, TritonCache)
        hidden = self.hidden(step.tokens, step.batch)
        self.model.cache.move_paths(*step.moves)
        return hidden[:, :1]

    def guess(self, features: Tensor, tokens: Tensor, batch: Batch, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.model.lm_head(self.hidden(tokens, batch))[:, : len(self.tokens)]
        return features, *self.proposals(logits, batch, draws)


def on_device(drafter: Eagle3Drafter | ModelDrafter, target: Model) -> DeviceEagle3Drafter | DeviceModelDrafter:
    if isinstance(drafter, Eagle3Drafter):
        return DeviceEagle3Drafter(drafter, target)
    return DeviceModelDrafter(drafter, target)
