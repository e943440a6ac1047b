"""What only a card can show. With one, the other tests in this folder also capture and replay real graphs."""

import pytest
import torch

from draftwood.spec.runners.cuda_graph.graphs import Graphs
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.triton.replay import capture
from tests.engines import drive, make_engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

REQUESTS = [
    Request(id="plain", prompt=list(range(3, 60)), max_tokens=40, ignore_eos=True),
    Request(
        id="sampled", prompt=[9], max_tokens=60, ignore_eos=True, sampling=SamplingParams(temperature=1, top_p=0.9)
    ),
    Request(
        id="adjusted", prompt=[8], max_tokens=9, min_tokens=9, logprobs=2, sampling=SamplingParams(presence_penalty=1)
    ),
]


@torch.inference_mode()
def test_a_replay_reads_the_buffers_again_and_runs_no_python():
    graphs, total, calls = Graphs(torch.device("cuda"), capture), torch.zeros(1, device="cuda"), []

    def add(amount):
        calls.append(total.add_(amount))

    for _ in range(5):
        graphs.run(add, 2)
    assert (total.item(), len(calls)) == (10, 2)  # one call to run it, and one to capture it


def test_serving_captures_nothing_and_never_makes_torch_wait(padded, head):
    engine = padded(draft=head, tree_rows=8)
    captured = set(engine.runner.graphed.graphs.replays)
    torch.cuda.set_sync_debug_mode("error")
    try:
        drive(engine, REQUESTS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert set(engine.runner.graphed.graphs.replays) == captured
    assert len(engine.drafter_set.drafters) == 3


@pytest.mark.parametrize(
    ("quantize", "kv_dtype"), [("none", "auto"), ("fp8", "fp8"), ("int8", "auto"), ("int4", "fp8")]
)
def test_graphs_give_the_eager_paths_text(padded, folder, quantize, kv_dtype):
    settings = {"draft": folder, "quantize": quantize, "kv_cache_dtype": kv_dtype, "tree_rows": 8}
    (graphed, stats), (eager, _) = (drive(padded(eager=eager, **settings), REQUESTS[2:]) for eager in (False, True))
    assert graphed["adjusted"].tokens == eager["adjusted"].tokens
    assert any(step.accepted for step in stats)


def test_a_full_batch_runs_with_steps_of_thousands_of_rows(folder):
    engine = make_engine(folder, device="cuda", draft="lookup", kv_cache_gb=None, max_num_seqs=64)
    requests = [Request(id=str(i), prompt=[i + 3] * 100, max_tokens=20, ignore_eos=True) for i in range(64)]
    assert all(len(output.tokens) == 20 for output in drive(engine, requests)[0].values())
