import shutil

import pytest

from draftwood.spec.text.snapshot import TokenizerSnapshot
from draftwood.spec.text.tokenizer import Tokenizer
from tests.models import EOS, byte_tokenizer, edit

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", str(tmp_path / "cache"))
    byte_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_second_snapshot_loads_nothing_and_outlives_the_files(folder):
    expected, first = Tokenizer.load(folder).encode_chat(CHAT), TokenizerSnapshot.of(folder)
    second = TokenizerSnapshot.of(folder, None, False, None, run=pytest.fail)
    shutil.rmtree(folder)
    assert second == first and second.eos_token == EOS and second.open().encode_chat(CHAT) == expected


def test_every_change_to_the_files_shows(folder):
    first = TokenizerSnapshot.of(folder)
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert TokenizerSnapshot.of(folder)[:2] == (0, first.digest)
    (folder / "chat_template.jinja").write_text("new {{ messages[0].content }}")
    assert TokenizerSnapshot.of(folder).open().render_chat(CHAT) == "new hi"
    (larger := byte_tokenizer()).add_tokens(["hi"])
    larger.save_pretrained(folder)
    last = TokenizerSnapshot.of(folder)
    assert last.digest != first.digest and last.open().encode("hi") == [259]


def test_every_change_to_the_options_shows(folder, tmp_path):
    for word in ("one", "two"):
        (tmp_path / "template").write_text(word + " {{ mood }}")
        for mood in ("glad", "sad"):
            snapshot = TokenizerSnapshot.of(folder, str(tmp_path / "template"), False, {"mood": mood})
            assert snapshot.open().render_chat(CHAT) == f"{word} {mood}"
