from pathlib import Path

import pytest

from draftwood.spec.errors import UserError
from draftwood.spec.utils.hub import find
from tests.hub import Hub

IMPORT = "from draftwood.spec.utils.hub import commits, find\n"


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path / "home")
    yield hub
    hub.server.shutdown()


def push(hub, tmp_path, names, content="{}"):
    for name in names:
        (path := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return hub.push(tmp_path / "repo")


def fetched(hub, call, **environment):
    folder = Path(hub.run(f"{IMPORT}print({call})", **environment))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_every_chat_template_is_fetched_and_only_one_copy_of_the_weights(hub, tmp_path):
    wanted = ["config.json", "model.safetensors", "tokenizer.model", "additional_chat_templates/tool_use.jinja"]
    wanted += ["mask_embedding.pt"]  # a draft that has one is refused
    push(hub, tmp_path, [*wanted, "pytorch_model.bin", "consolidated.safetensors", "onnx/model.safetensors"])
    assert set(fetched(hub, "find('a/model', pickles=True)")) == set(wanted)


@pytest.mark.parametrize("names", [("config.json", "pytorch_model.bin"), ("adapter_config.json", "adapter_model.bin")])
def test_pickled_weights_are_fetched_where_there_are_no_others(hub, tmp_path, names):
    push(hub, tmp_path, [*names, "training_args.bin"])
    assert set(fetched(hub, "find('a/draft', pickles=True)")) == set(names)


@pytest.mark.parametrize("listing", ["", "snapshot_download('a/model', allow_patterns='config.json')"])
def test_a_cache_of_only_the_needed_files_loads_offline(hub, tmp_path, listing):
    needed = ["config.json", "model.safetensors"]
    push(hub, tmp_path, [*needed, "all_results.json", "merges.txt"])
    hub.run(f"from huggingface_hub import *\n{listing}\nfor file in {needed}: print(hf_hub_download('a/model', file))")
    assert set(fetched(hub, "find('a/model')", HF_HUB_OFFLINE="1")) == set(needed)


def test_a_process_that_is_given_a_commit_keeps_to_it_when_main_moves(hub, tmp_path):
    old = push(hub, tmp_path, ["config.json", "model.safetensors"], "old")
    commits = hub.run(f"{IMPORT}find('a/model', weights=False)\nprint(commits)")
    push(hub, tmp_path, ["config.json", "model.safetensors"], "new")
    assert set(fetched(hub, "find('a/model')").values()) == {"new"}
    assert set(fetched(hub, f"commits.update({commits}) or find('a/model')").values()) == {"old"}
    assert set(fetched(hub, f"find('a/model@{old}')").values()) == {"old"}


def test_a_mirror_whose_api_names_a_commit_that_it_lacks_still_serves(hub, tmp_path):
    push(hub, tmp_path, ["config.json", "model.safetensors"])
    hub.listed = "f" * 40
    assert set(fetched(hub, "find('a/model')")) == {"config.json", "model.safetensors"}


FILES = [
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K.gguf",
    "m-UD-Q4_K.gguf",
    "mmproj-F16.gguf",
    "n.q8_0.gguf",
]
PARTS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]


def test_only_the_gguf_files_of_the_tag_are_fetched_and_they_load_offline(hub, tmp_path):
    push(hub, tmp_path, [*FILES, *PARTS])
    code = f"{IMPORT}print(find('a/model:q6_k@main').name, find('a/model').name)"
    assert hub.run(code) == hub.run(code, HF_HUB_OFFLINE="1") == "m-Q6_K-00001-of-00002.gguf m-Q4_K_M.gguf"
    assert len(list(hub.home.glob("**/snapshots/**/*.gguf"))) == 3


@pytest.mark.parametrize(
    ("tag", "found"),
    [
        (":F16", "m-F16.gguf"),
        (":Q4_K", "m-Q4_K.gguf"),
        (":UD-Q4_K", "m-UD-Q4_K.gguf"),
        (":Q8_0", "n.q8_0.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
        (":Q6_K", PARTS[0]),
        ("/Q6_K", PARTS[0]),
        (":Q9", "no GGUF file for Q9; name one of these.*m-F16.gguf"),
        ("", "several GGUF files"),
    ],
)
def test_a_tag_chooses_among_a_folders_gguf_files(tmp_path, tag, found):
    (tmp_path / "Q6_K").mkdir()
    for name in (*FILES, *PARTS):
        (tmp_path / name).touch()
    if found in (*FILES, *PARTS):
        assert find(f"{tmp_path}{tag}") == tmp_path / found
    else:
        with pytest.raises(UserError, match=found):
            find(f"{tmp_path}{tag}")
