"""The command as its own process, with an engine in another."""

import json
import re
import subprocess

import httpx

from tests.adapters import adapt
from tests.server import scripted
from tests.server.batch.samples import request
from tests.server.running import DRAFTWOOD, ROOT, SMALL_ENGINE, serve, wait_until


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["run-batch", "-i", path, "-o", path.with_name("out")]


def test_a_kill_and_an_engines_crash_lose_and_repeat_no_row(tmp_path):
    rows = [request(f"r{n}", **scripted.say(f"Answer number {n}.", step=1, pause_ms=10)) for n in range(30)]
    rows[-1]["body"]["cache_salt"] = "poison"
    output, command = tmp_path / "out", [*scripted.COMMAND, *write(tmp_path / "in", rows), "--model", scripted.MODEL]
    slowly = ["--max-num-seqs", "1", "--enable-metrics", "--port", "0"]
    with subprocess.Popen([*command, *slowly], stderr=subprocess.PIPE, text=True, cwd=ROOT) as first:
        url = next(found[1] for line in first.stderr if (found := re.search(r"metrics are at (\S+)", line)))
        assert httpx.get(url).headers["content-type"].startswith("text/plain")
        wait_until(lambda: output.read_text().count("\n") >= 2)
        first.kill()
    kept = output.read_text().splitlines()[:2]
    second = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert second.returncode == 0 and "30 of 30 rows (100%), 1 failed" in second.stderr
    *answered, crashed = map(json.loads, lines := output.read_text().splitlines())
    texts = [row["response"]["body"]["choices"][0]["message"]["content"] for row in answered]
    assert texts == [f"Answer number {n}." for n in range(29)] and lines[:2] == kept
    assert (crashed["response"]["status_code"], crashed["error"]["code"]) == (500, "engine_crashed")


def test_each_answer_equals_the_servers(tiny_llama, tmp_path):
    options = [{"temperature": 0}, {"seed": 3, "n": 2, "logprobs": True}, {"seed": 1, "guided_regex": "[ab]{5}"}]
    options += [{"model": "tuned", "temperature": 0, "logprobs": True}, {"model": "absent"}, {"top_k": -2}]
    rows = [request(f"r{n}", max_tokens=12, **fields) for n, fields in enumerate(options)]
    adapt(tiny_llama, tmp_path / "adapter")
    flags = [tiny_llama, *SMALL_ENGINE, "--enable-lora", "--lora-modules", f"tuned={tmp_path / 'adapter'}"]
    with serve(*flags, wait=False) as server:
        subprocess.run([*DRAFTWOOD, *write(tmp_path / "in", rows), *flags], check=True, cwd=ROOT)
        server.connect(server.wait_for_log(r"listening on (http://\S+)")[1])
        for row, line in zip(rows, (tmp_path / "out").read_text().splitlines(), strict=True):
            ours, theirs = json.loads(line)["response"], server.http.post(row["url"], json=row["body"])
            assert ours["status_code"] == theirs.status_code
            assert all(ours["body"].get(key) == theirs.json().get(key) for key in ("choices", "model", "error"))
