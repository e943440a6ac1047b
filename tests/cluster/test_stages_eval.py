import re
import sys

from draftwood.evals.stages import main


def test_it_sets_a_server_of_stages_against_one_process(tmp_path, tiny_llama, capsys, monkeypatch):
    (prompts := tmp_path / "prompts.txt").write_text("Why is the sky blue?\nName a river.\n")
    flags = ["--requests", "2", "--rounds", "1", "--max-tokens", "6", "--kv-cache-gb", "0.01", "--draft", "off"]
    monkeypatch.setattr(sys, "argv", ["stages", str(prompts), "--model", tiny_llama, *flags])
    main()
    memory, rates, bits = capsys.readouterr().out.splitlines()
    assert re.search(r"16 clients: [\d.]+ against [\d.]+", rates) and memory.count(" MB (") == 2
    assert bits.endswith("2 of 2")
