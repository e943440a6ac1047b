"""What earlier versions stored still opens whole. The expected numbers are those that they computed."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch

from draftwood.cli import main
from draftwood.commands import serve
from draftwood.commands.config_file import fill_from_file
from draftwood.drafts.eagle3.checkpoint import load_head, weights_digest
from draftwood.drafts.files.card import SHIPPED
from draftwood.evals.results import load_result
from draftwood.spec.datasets.prompts import read_conversations
from draftwood.spec.errors import UserError
from draftwood.training.data.shards import Shards, read_example
from draftwood.training.learning.folder import LearnFolder, recordings_in
from draftwood.training.learning.round import run_round
from draftwood.training.learning.settings import round_is_due
from tests.engines import make_engine
from tests.training.learning.traffic import requests, tapped
from tests.training.learning.traffic import run as send

SMALL = "--device cpu --threads 1 --kv-cache-gb 0.001"
DISTILL = f"distill model --preset recipe.toml {SMALL}"
EVAL = f"eval model --prompts prompts.jsonl --max-tokens 12 {SMALL} --json new.json"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent, tmp_path / "stored"))


def run(command):
    assert main(command.split()) == 0


def stored(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize(
    ("name", "digest", "total", "frequent"),
    [
        ("draft", "52055a5c885a6ccb", 728.218904, [0, 1, 2, 3, 4, 5]),
        ("adapter", "25530d6d0acc4fb7", 728.315871, [141, 4, 0, 180, 129, 1]),
        ("graft", "1d4d4c2c5da64868", 704.707747, [129, 13, 4, 141, 88, 79]),
        ("learned/versions/000001", "4e37b186d4cc3c5d", 775.463551, [0, 48, 199, 191, 22, 1]),
    ],
)
def test_drafts_load_with_the_same_weights_and_export(name, digest, total, frequent):
    head = load_head(name)
    assert (weights_digest(head), head.vocabulary[:6].tolist()) == (digest, frequent)
    assert sum(weight.double().abs().sum() for weight in head.weights.values()) == pytest.approx(total, abs=1e-3)
    assert (head.config.aux_layers, head.config.max_positions) == ((0, 1, 2), 64)
    run(f"export {name} --out exported --dtype float32")
    torch.testing.assert_close(load_head("exported").weights["fc"], head.weights["fc"])


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("smollm2-135m-instruct", "0d3e8b9c2b63936f"),
        ("smollm2-360m-instruct", "f05d9db9425de8ce"),
        ("smollm2-1.7b-instruct", "842d04cb7f57e459"),
        ("smollm3-3b", "21e8755d0c95a15b"),
        ("smollm3-3b-v2", "3996dca3b92f7b58"),
    ],
)
def test_shipped_drafts_keep_the_names_and_digests_that_adapters_know_them_by(name, digest):
    assert weights_digest(load_head(SHIPPED / name)) == digest


def test_an_update_loads_onto_its_shipped_parent_and_onto_no_other(monkeypatch):
    monkeypatch.setattr("draftwood.drafts.eagle3.checkpoint.SHIPPED", Path())
    shutil.copytree("draft", "tiny")
    head = load_head("update")
    assert (weights_digest(head), head.vocabulary[:6].tolist()) == ("45ec82f60a2fd853", [0, 78, 1, 139, 205, 2])
    assert sum(weight.double().abs().sum() for weight in head.weights.values()) == pytest.approx(727.890012, abs=1e-3)
    shutil.copytree("learned/versions/000001", "tiny", dirs_exist_ok=True)
    with pytest.raises(UserError, match="stored as changes to shipped:tiny"):
        load_head("update")


def test_shards_give_back_a_shared_opening_and_the_prompts_labels():
    first, second, *_ = map(read_example, Shards(Path("shards-3")).index())
    assert [(len(each.features), len(each.labels(9)[0])) for each in (first, second)] == [(53, 14), (54, 15)]
    assert torch.equal(first.features[:38], second.features[:38]) and first.features[:38].any(1).all()


def test_an_adapter_finds_a_shipped_base_by_name(monkeypatch):
    Path("weights").mkdir()
    Path("draft").rename("weights/tiny")
    monkeypatch.setattr("draftwood.drafts.eagle3.checkpoint.SHIPPED", Path("weights"))
    card = Path("adapter/card.json")
    card.write_text(card.read_text().replace("/data/draft", "shipped:tiny"))
    assert weights_digest(load_head("adapter")) == "25530d6d0acc4fb7"


@pytest.mark.parametrize(
    ("out", "flags", "message"),
    [
        ("stopped-training", "", "resuming training at step 5"),
        ("stopped-capturing", "", "3 answers were captured before"),
        ("again", "--data shards", "8 answers were captured before"),
    ],
)
def test_unfinished_runs_and_shards_end_as_the_unbroken_run_did(out, flags, message, caplog):
    run(f"{DISTILL} --prompts prompts.jsonl --out {out} {flags}")
    assert message in caplog.text
    resumed, unbroken = load_head(out), load_head("draft")
    assert resumed.config == unbroken.config
    assert resumed.card["run"]["steps"] == unbroken.card["run"]["steps"]
    if out == "stopped-training":  # a new head's start takes eigenvectors, whose signs may differ between machines
        torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0.02, rtol=0.02)


def test_a_run_on_rows_with_parts_that_were_then_dropped_finishes_and_other_prompts_are_refused(caplog, capsys):
    rows = [json.loads(line) for line in Path("prompts.jsonl").read_text().splitlines()]
    Path("other.jsonl").write_text("\n".join(json.dumps({"prompt": f"no. {n}"}) for n in range(len(rows))))
    assert main(f"{DISTILL} --prompts other.jsonl --out stopped-capturing".split()) == 1
    assert "has prompts=" in capsys.readouterr().err
    Path("prompts.jsonl").write_text("\n".join(json.dumps(row | {"history": [["Hi", "Ho"]]}) for row in rows))
    for out in ("stopped-capturing", "stopped-training"):
        run(f"{DISTILL} --prompts prompts.jsonl --out {out}")
        assert load_head(out).card["data"]["answer_count"] == load_head("draft").card["data"]["answer_count"]
    assert "3 answers were captured before" in caplog.text and "resuming training at step 5" in caplog.text


def test_a_run_in_rounds_goes_on_from_its_graft(caplog):
    flags = "--donor draft --set graft_rank=2 --set disk_gb=0.00001"
    run(f"{DISTILL} --prompts prompts.jsonl {flags} --out stopped-in-round-2")
    assert "resuming training at step" in caplog.text and "grafting" not in caplog.text
    resumed, unbroken = load_head("stopped-in-round-2"), load_head("graft")
    assert [resumed.card["run"][name] for name in ("steps", "rounds")] == [unbroken.card["run"]["steps"], 2]
    assert resumed.card["data"]["answer_count"] == unbroken.card["data"]["answer_count"]
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0.02, rtol=0.02)


def test_a_learn_folder_is_served_recorded_in_learned_from_and_distilled(caplog):
    engine = make_engine("model", draft="draft")
    with (folder := LearnFolder(Path("learned"))).held():
        config, tap = tapped(engine, folder.path)
        assert folder.current(pytest.fail).history[0][:4] == (1, 20 / 17, 20 / 15, 16)
        assert not round_is_due(config)
        send(engine, tap, requests(1, max_tokens=6))
        tap.use_idle_time(lambda _: False)
        assert [sum(len(recordings_in(side)) for side in sides) for sides in (folder.traffic, folder.general)] == [
            21,
            4,
        ]
        assert "from 1.33 to" in run_round(config, pytest.fail)
    run(f"{DISTILL} --prompts learned --set label_tokens=16 --lora --init learned/versions/000001 --out again")
    assert "21 answers were captured before" in caplog.text


def test_a_learn_folder_that_does_not_name_its_adapter_is_refused_to_one():
    source = stored("learned/learn.json") | {"adapter_weights": "0" * 16}
    with pytest.raises(UserError, match="learned with other adapter weights"):
        LearnFolder(Path("learned")).claim(source, "tuned")


def test_a_capture_trains_an_adapter_on_a_stored_draft():
    rows = [json.loads(line) for path in Path("traffic").iterdir() for line in path.read_text().splitlines()]
    tokens = [(c.prompt_tokens, c.answer_tokens) for c in read_conversations("traffic")]
    assert tokens == [(row["prompt_tokens"], row["answer_tokens"]) for row in rows]
    run(f"{DISTILL} --prompts traffic --use-answers --lora --init draft --out again")
    assert load_head("again").card["data"]["answer_tokens"] == load_head("adapter").card["data"]["answer_tokens"]


@pytest.mark.parametrize("suffix", ["toml", "yaml", "json"])
def test_a_serve_config_gives_the_same_settings(suffix):
    serve.add_arguments(parser := argparse.ArgumentParser())
    fill_from_file(args := parser.parse_args([]), Path(f"serve.{suffix}"), serve.add_arguments)
    assert (args.model, args.draft, args.threads, args.kv_cache_gb) == ("model", "draft", 1, 0.001)
    assert (args.served_model_name, args.max_queue) == (["tiny", "other"], 64)


def test_an_acceptance_result_is_a_baseline_that_its_draft_still_meets():
    run(f"{EVAL} --draft draft --against acceptance.json")
    for new, old in zip(stored("new.json")["runs"], stored("acceptance.json")["runs"], strict=True):
        assert new.keys() >= old.keys()
        assert new["baseline"]["answers"] == 8
        assert new["baseline"]["tokens_per_step"] == old["all"]["tokens_per_step"]
        # Lookup has got better by about 0.17 since, and another CPU's kernels may round otherwise.
    assert abs(new["baseline"]["gain"]["value"] - 0.17) < 0.15


def test_a_bench_result_gives_the_stored_plan():
    run("plan bench.json --replicas 3 --json new.json")
    new, old = load_result(Path("new.json"), "plan"), load_result(Path("plan.json"), "plan")
    del old["pools"], old["assumptions"]  # that release proposed a pool for prompts too short to go to one
    assert {name: new[name] for name in old} == old


def test_a_quality_result_has_the_fields_of_a_new_one():
    run(f"{EVAL} --quality --quantize int8 --max-kl 1")
    new, old = (load_result(Path(name), "quality") for name in ("new.json", "quality.json"))
    assert new.keys() >= old.keys()
    assert (new["answers"], new["failed"]) == (old["answers"], old["failed"])
