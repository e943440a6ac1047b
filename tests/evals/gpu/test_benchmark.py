import re

from rich.console import Console

from draftwood.evals.gpu.benchmark import Workload, benchmark
from draftwood.evals.gpu.random_model import TINY, Case
from draftwood.spec.speculation.costs import StepCosts
from draftwood.verify_kernels.backends import load_kernels


def test_the_benchmark_fills_every_table_and_labels_what_is_simulated(monkeypatch):
    monkeypatch.setattr(StepCosts, "measure", lambda *_: StepCosts({1: 1.0, 16: 1.1}))  # slow in the interpreter
    cases, model = (Case(1, 2, 20),), TINY | {"num_hidden_layers": 1}
    work = Workload(model, steps=cases, attention=cases, loads=cases, repeats=1, bandwidth_bytes=1 << 20)
    console = Console(width=200, record=True)
    for table in benchmark(load_kernels("triton"), work):
        assert table.row_count == 1
        assert all(re.match(r"\d", cell) for column in table.columns for cell in column.cells)
        console.print(table)
    text = console.export_text()
    assert all(words in text for words in ("FlexAttention", "masked SDPA", "transformers", "SIMULATED"))
