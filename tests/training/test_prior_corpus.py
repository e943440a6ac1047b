import json

import pytest

from draftwood.drafts.model_free.prior import read_corpus
from draftwood.spec.errors import UserError
from draftwood.training import prior_corpus
from draftwood.training.prior_corpus import main, own_text, pack

PASSAGE = "The old mill by the river was built in 1820, and it ground corn."
OWN = "That makes it one of the oldest buildings in the valley,\n  and people still come from far to look at its wheel."


def test_an_answer_keeps_its_own_words_and_loses_what_it_copies():
    assert own_text(OWN, PASSAGE) == OWN
    assert own_text(f"{OWN} {PASSAGE.upper()}", PASSAGE) == f"{OWN}."
    assert own_text(f"Yes. {PASSAGE}", PASSAGE) == ""


def test_a_loop_is_dropped():
    assert own_text(" ".join([OWN] * 4), "") == ""


def test_the_command_packs_given_and_new_answers_and_no_prompt(tmp_path, tiny_llama):
    question = {"role": "user", "content": PASSAGE}
    rows = [[question, {"role": "assistant", "content": OWN}], [question]]
    (prompts := tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    main([str(prompts), "--out", str(out := tmp_path / "text.xz"), "--model", tiny_llama, "--max-tokens", "12"])
    texts = list(read_corpus(out, 10**6))
    assert len(texts) == 2 and OWN in texts and "mill" not in "".join(texts)


def test_too_much_text_is_refused(monkeypatch):
    monkeypatch.setattr(prior_corpus, "MOST_BYTES", 50)
    with pytest.raises(UserError, match="the most is 50"):
        pack([OWN])
