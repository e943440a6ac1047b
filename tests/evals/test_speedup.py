import re

import pytest

from draftwood.evals.speedup import main


@pytest.mark.parametrize("flags", [["--draft"], ["--prior-costs", "--draft"]])
def test_it_prints_each_policy_against_the_first(tmp_path, tiny_llama, capsys, flags):
    (prompts := tmp_path / "prompts.txt").write_text("Why is the sky blue?\nName a river.\n")
    main([str(prompts), "--model", tiny_llama, "--max-tokens", "12", *flags, tiny_llama])
    out = capsys.readouterr().out
    ratios = dict(re.findall(r"^(\w+) +([\d.]+) times", out, re.MULTILINE))
    assert list(ratios) == (["copying", "recycling", "lookup"] if len(flags) > 1 else ["off", "lookup", "draft"])
    assert next(iter(ratios.values())) == "1.000"
    assert ("of a second start" in out) == (len(flags) > 1)
