import errno
import io
import json
import os
import random
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from draftwood.server.batch.results import ResultFile
from draftwood.spec.errors import UserError
from tests.server.batch.samples import answers, request, requests


@pytest.fixture
def done(batch):
    batch.write(*requests(4))
    assert batch.run() == 0
    return batch


def test_a_file_cut_at_any_byte_is_carried_on(done):
    draw, lines = random.Random(0), done.output.read_bytes().splitlines(keepends=True)
    ends = [0, 1, 12, len(lines[0]) - 1, len(lines[0]), len(lines[0]) + 1, *draw.sample(range(1500), 8)]
    for end in ends:
        kept = b"".join(draw.sample(lines, 4))[:end]
        done.output.write_bytes(kept + bytes(draw.choice([0, 9]) * (kept[-1:] != b"}")))
        whole = [line for line in lines if line.rstrip() in kept]
        assert done.run() == 0 and done.texts() == answers(4)
        assert all(line in done.output.read_bytes() for line in whole)
        assert len(done.engine.asked if done.engine else ()) == 4 - len(whole)


def test_a_finished_batch_starts_no_engine_even_if_all_has_moved(done, tmp_path):
    before = done.output.read_bytes()
    done.output, done.model = done.output.rename(tmp_path / "other"), shutil.move(done.model, tmp_path / "moved")
    assert done.run("--draft", "off", "--max-num-seqs", 3) == 0
    assert done.engine is None and done.output.read_bytes() == before


def test_failed_and_new_rows_run_and_the_others_stay(batch):
    batch.write(request("r0"), request("r1", top_p=2), request("r2"))
    assert batch.run() == 0
    before = batch.output.read_bytes()
    assert batch.run() == 0 and batch.output.read_bytes() == before
    batch.output.chmod(0o600)
    batch.output = batch.output.with_name("link")
    batch.output.symlink_to("out.jsonl")
    batch.write(*reversed(requests(4)))
    assert batch.run() == 0 and batch.texts() == answers(4)[::-1] and len(batch.engine.asked) == 2
    assert batch.output.is_symlink() and batch.output.stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(batch.output.parent)) == ["in.jsonl", "link", "model", "out.jsonl"]


def test_answers_to_other_questions_or_from_another_model_are_never_mixed(done):
    assert "other settings" in done.refuses("--quantize", "int8")
    assert "other settings" in done.refuses("--override-generation-config", '{"temperature": 0}')
    done.write(*requests(3))
    assert "line 4 of" in done.refuses()
    done.write(request("r0", "something else"), *requests(4)[1:])
    assert "line 1 of" in done.refuses() and "has changed" in done.complaint
    done.write(*requests(4))
    (done.model / "model.safetensors").write_text("[]")
    assert "another model" in done.refuses()


def test_a_file_that_holds_anything_else_is_left_alone(done):
    ours = done.output.read_text()
    theirs = json.dumps({"id": "batch_req_123", "custom_id": "r0", "response": None, "error": {"code": "x"}})
    for text in ("notes", "{a b", theirs, f"{theirs}\n", f"{ours}notes", f'{ours}{{"a": 1}}', f"{ours[:50]}\n{ours}"):
        done.output.write_text(text)
        assert "not a result that run-batch wrote" in done.refuses()
    done.output.write_text(ours * 2)
    assert "line 5 of" in done.refuses() and "repeats" in done.complaint
    done.output.write_text(ours.replace("_dw1_", "_dw2_"))
    assert "upgrade draftwood" in done.refuses()
    done.output.unlink()
    done.output.hardlink_to(done.input)
    assert "is the input file" in done.refuses()


def test_results_of_format_version_1_are_carried_on(batch):
    batch.write(*requests(2))
    stored = "batch_req_dw1_733d1bf9_c89a148b_c674c0caec390479401fe573"
    line = {"id": stored, "custom_id": "r1", "response": {"body": {"choices": [{"text": "kept"}]}}, "error": None}
    batch.output.write_text(json.dumps(line))
    assert batch.run() == 0 and batch.texts() == [("r0", "say r0"), ("r1", "kept")]


def test_a_second_run_is_refused_even_after_the_first_has_tidied_the_file(done):
    def second_run(engine):
        with pytest.raises(UserError, match="another run is writing") as caught:
            ResultFile(done.output, None)
        refusals.append(caught)

    done.output.write_bytes(done.output.read_bytes()[:-20])
    done.on_answer, refusals = second_run, []
    assert done.run() == 0 and done.texts() == answers(4) and refusals


def test_a_full_disk_stops_the_run_with_whole_lines(batch, monkeypatch):
    class Filling(io.FileIO):
        def write(self, data):
            if self.tell() > 1000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:100])

    batch.write(*requests(9))
    with monkeypatch.context() as patch:
        plain = Path.open
        patch.setattr(Path, "open", lambda path, *a, **k: Filling(path, *a) if a == ("a+b",) else plain(path, *a, **k))
        assert batch.run() == 1 and "No space left" in batch.complaint
    kept = len(batch.results())
    assert batch.run() == 0 and batch.texts() == answers(9) and len(batch.engine.asked) == 9 - kept < 9


def test_sigterm_keeps_what_is_done(batch):
    batch.write(*requests(40))
    batch.on_answer = lambda engine: len(engine.asked) > 8 and os.kill(os.getpid(), signal.SIGTERM)
    assert batch.run("--max-num-seqs", 1) == 143 and 0 < len(batch.results()) < 40
    batch.on_answer = lambda engine: None
    assert batch.run() == 0 and batch.texts() == answers(40)


def test_files_that_change_under_a_run_lose_nothing(batch):
    def put_other_file(engine):
        batch.output.unlink()
        batch.output.write_text("mine")

    rows = [request(f"r{number}", metadata="x" * 20_000) for number in range(8)]
    batch.write(*rows)
    batch.on_answer = lambda engine: batch.write(*rows[:4])
    assert batch.run("--max-num-seqs", 1) == 1 and "changed while the batch ran" in batch.complaint
    batch.write(*rows)
    batch.on_answer = lambda engine: batch.output.unlink(missing_ok=True)
    assert batch.run() == 0 and batch.texts() == answers(8)
    batch.write(
        *reversed(requests(2)),
    )
    batch.output.unlink()
    batch.on_answer = put_other_file
    assert batch.run() == 1 and batch.output.read_text() == "mine"


def test_urls_are_fetched_and_uploaded_to_and_their_signatures_stay_secret(batch, tmp_path, caplog):
    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(data)

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200 if "fresh" in self.path else 403)
            self.end_headers()

        def log_message(self, *_):
            pass

    batch.write(*requests(2))
    data, uploads, output = batch.input.read_bytes(), [], batch.output
    with HTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        batch.input, batch.output = (f"http://127.0.0.1:{store.server_port}/{name}?key=stale" for name in "ab")
        assert batch.run("--output-tmp-dir", tmp_path) == 1 and "status 403" in batch.complaint
        assert "stale" not in batch.complaint + caplog.text
        batch.output = batch.output.replace("stale", "fresh")
        assert batch.run("--output-tmp-dir", tmp_path) == 0 and batch.engine is None
        store.shutdown()
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "model"]
    batch.output = output
    output.write_bytes(uploads[-1])
    assert batch.texts() == answers(2)
