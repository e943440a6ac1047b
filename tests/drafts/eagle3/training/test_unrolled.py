"""The head that is trained is the head that is served, and the one that speculators runs."""

import pytest
import torch

from draftwood.drafts.eagle3.checkpoint import load_head, save_head
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.eagle3.training import unrolled
from draftwood.drafts.eagle3.training.head import Eagle3Head
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import Model
from draftwood.training.data.batches import collate
from draftwood.training.data.shards import Example
from draftwood.training.publishing.export import export
from draftwood.verify_kernels import batch as paged
from draftwood.verify_kernels.backends import load_kernels
from tests.heads import random_head
from tests.models import tiny_model

CPU = torch.device("cpu")
VARIANTS = [{}, {"norm_before_residual": True, "norm_output": True, "aux_layers": (1, 2, 3)}]
VARIANTS += [{"input_norm": "joint"}, {"input_norm": "each", "qk_norm": True}]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Checkpoint.open(tiny_model(tmp_path_factory.mktemp("target")))


def example(prompt, answer):
    labels = torch.zeros(answer, 1)
    return Example(torch.randint(259, (prompt + answer,)), torch.randn(prompt + answer - 2, 192), labels, labels)


@torch.no_grad()
def unroll(head, target, batch, keep=lambda depth: depth.rows >= 0):
    model = Eagle3Head(**vars(head)).unroll(target, CPU, torch.rand(192) + 0.5)
    return model(batch, torch.arange(259), 3, keep)


def served_chain(head, target, features, tokens, root):
    """The serving head's logits at three depths from `root`, in the order of `head.vocabulary`."""
    served = Eagle3Model(
        head, Model(target, load_kernels("reference", "cpu", torch.float32, 1), 64, "none"), 64, "none"
    )
    served.allocate(4)
    states = list(features.chunk(3, 1))
    served.follow(states, list(range(root)), tokens[:root], paged.Batch.of([paged.Rows.chain(range(4), 1, root)], CPU))
    hidden = served.features(states, [root])
    for row in range(root, root + 3):
        hidden, logits = served.guess(
            hidden, tokens[row : row + 1], paged.Batch.of([paged.Rows.chain(range(4), row + 1, 1)], CPU), row - root
        )
        yield logits[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_unrolled_logits_are_the_serving_heads_whatever_else_is_in_the_batch(target, variant):
    head = random_head(target, **variant)
    examples = [example(9, 7), example(20, 12), example(3, 2)]
    batch = collate(examples, CPU)
    chosen = 14 + 22  # row 22 of the second example
    depths = unroll(head, target, batch, lambda depth: (depth.rows >= chosen) | (depth.rows % 2 == 0))
    expected = served_chain(head, target, examples[1].features, examples[1].tokens[1:], 22)
    for index, (depth, logits) in enumerate(zip(depths, expected, strict=True)):
        ours = depth.logits[depth.rows == chosen + index][0]
        torch.testing.assert_close(ours[head.vocabulary], logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_speculators_gives_our_logits_from_our_export_and_we_read_what_it_saves(target, variant, tmp_path):
    eagle3 = pytest.importorskip("speculators.models.eagle3", reason="run by `make test-exchange`")
    save_head(random_head(target, **variant), tmp_path)
    export(str(tmp_path), None, tmp_path / "exported", "speculators", 100, "float32")
    config = eagle3.Eagle3SpeculatorConfig.from_pretrained(tmp_path / "exported")
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = eagle3.Eagle3DraftModel.from_pretrained(tmp_path / "exported", config=config)
    batch, seen = collate([example(1, 24)], CPU), []
    theirs.lm_head.register_forward_hook(lambda module, inputs, logits: seen.append(logits[0]))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        theirs(batch.features[None], batch.tokens[None], torch.zeros_like(batch.tokens[None]), ttt_steps=3)
    theirs.save_pretrained(tmp_path / "saved")
    ours, read_back = load_head(tmp_path), load_head(tmp_path / "saved", target)
    ids = torch.arange(100) + theirs.d2t
    assert read_back.vocabulary.tolist() == ids.tolist()
    for head in (ours, read_back):
        for depth, logits in zip(unroll(head, target, batch), seen, strict=True):
            torch.testing.assert_close(depth.logits[:, ids], logits[: len(depth.rows)], atol=2e-4, rtol=1e-4)


def test_attention_never_goes_to_cudnn_and_suits_the_memory_efficient_kernel(target, monkeypatch):
    attention, seen = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(query, keys, *rest):
        cuda = torch.backends.cuda
        seen.add((cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), query.shape[1] == keys.shape[1]))
        return attention(query, keys, *rest)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(unrolled, "_plain", unrolled._fused)  # as on a GPU
    unroll(random_head(target), target, collate([example(9, 7)], CPU))
    assert seen == {(False, True, True)}


@pytest.mark.parametrize("depth", [0, 2])
def test_the_cpus_attention_is_the_gpus(depth):
    torch.manual_seed(depth)
    before = torch.arange(9) <= torch.arange(4, 9)[:, None]
    inputs = torch.randn(5, 6, 8), torch.randn(9, 2, 2, 8), torch.randn(depth, 5, 2, 2, 8), before
    torch.testing.assert_close(unrolled._plain(*inputs), unrolled._fused(*inputs))
