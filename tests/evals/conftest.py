import json

import pytest

from draftwood.cli import main


@pytest.fixture
def evaluate(tiny_llama, tmp_path):
    """Runs `draftwood eval` on a tiny model, and returns its result."""
    categories = ["[bold]plain", r"$\oops$"]  # markup to rich, and bad mathematics to matplotlib
    rows = [{"prompt": f"secret {n} " * 12, "category": categories[n % 2]} for n in range(6)]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(*flags, status=0, to="out.json"):
        common = ["--prompts", prompts, "--max-tokens", 24, "--kv-cache-gb", 0.01, "--threads", 1]
        assert main(["eval", tiny_llama, *map(str, [*common, "--json", tmp_path / to, *flags])]) == status
        return json.loads((tmp_path / to).read_text()) if (tmp_path / to).exists() else None

    return run
