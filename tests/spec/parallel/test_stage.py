"""Stages in one process, one after another, for every family."""

import pytest
import torch

from draftwood.evals.gpu.random_model import LLAMA_8B, RandomCheckpoint
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import load_model
from draftwood.spec.parallel.stage import Activations, Stage, possible_cuts, sampled_digest, stage_layers
from draftwood.verify_kernels.backends import load_kernels
from draftwood.verify_kernels.batch import Batch, Rows
from tests.families import GEMMA4, tiny_family

DEEPER = {"gemma4": {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"][:2] * 3}}


@pytest.mark.parametrize("name", ["biases", "qwen3 moe", "qwen3.5 moe", "gemma3", "gemma4", "gemma4 moe", "gpt-oss"])
@torch.inference_mode()
def test_stages_read_only_their_layers_and_give_the_whole_models_bits(name, tmp_path):
    folder, kernels = tiny_family(tmp_path, name, **DEEPER.get(name, {})), load_kernels("auto", "cpu", torch.float32, 1)
    tokens, batch = list(range(3, 40)), Batch.of([Rows.chain(range(3), 0, 37)], kernels.device)
    whole = load_model(Checkpoint.open(folder), kernels, 64, "int8")
    whole.allocate(3)
    layers, count = range(whole.architecture.layers), len(possible_cuts(whole.architecture)) + 1
    hidden, states = whole(tokens, batch, layers)
    for rank in range(count):
        stage = Stage(checkpoint := Checkpoint.open(folder), kernels, rank, count, 64, "int8")
        stage.model.allocate(3)
        carried = carried if rank else Activations(stage.model.embed(tokens), {})  # noqa: F821
        stage.run(tokens, batch, layers, None, carried)
        read = {int(own.split(".")[2]) for own in checkpoint.asked if own.startswith("model.layers.")}
        assert read == set(stage.layers)
        assert rank == 0 or not checkpoint.asked & set(whole.architecture.tables)
    assert count > 1 and carried.residual.equal(hidden)
    assert all(carried.aux_states[layer].equal(states[layer]) for layer in layers)


def test_the_first_stage_gets_fewer_layers_for_its_tables_and_draft():
    shape = RandomCheckpoint.shaped(LLAMA_8B).architecture
    assert [list(map(len, stage_layers(shape, count, "it"))) for count in (1, 2, 4)] == [[32], [14, 18], [5, 9, 9, 9]]
    assert [len(own) for own in stage_layers(shape, 32, "it")] == [1] * 32
    with pytest.raises(UserError, match="it can be cut into at most 32 stages"):
        stage_layers(shape, 33, "it")


def test_a_fine_tune_under_the_same_name_has_another_digest(tmp_path):
    scales = {"a": 0.1, "copy": 0.1, "b": 0.2}
    folders = [tiny_family(tmp_path / name, "llama", initializer_range=scale) for name, scale in scales.items()]
    first, copy, other = (sampled_digest(Checkpoint.open(folder)) for folder in folders)
    assert first == copy != other
