from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo

INFO = ModelInfo(
    vocab_size=256,
    max_model_len=512,
    eos_tokens=frozenset(),
    sampling_defaults={},
    kv_pages=40,
    page_tokens=16,
    backend="cpu",
    draft="lookup",
)
# Two trees. One keeps two nodes and the other none.
STEP = StepStats(
    running=2,
    waiting=3,
    used_pages=10,
    prompt_rows=6,
    decoding=2,
    trees=2,
    tokens=4,
    drafted=[("head", 1), ("head", 1), ("lookup", 1), ("head", 2), ("head", 2), ("lookup", 3)],
    accepted=[("lookup", 1), ("head", 2)],
    stage_s={"draft": 0.002, "forward": 0.008},
    plain_s=0.015,
)
