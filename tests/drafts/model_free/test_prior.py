import json
import lzma
import random
from collections import Counter

import pytest

from draftwood.drafts.model_free import prior
from draftwood.drafts.model_free.prior import CORPUS, LONGEST_CONTEXT, Prior, count_ngrams, load_prior
from draftwood.spec.text.snapshot import TokenizerSnapshot
from tests.models import SMALL


def chances(table, tail):
    table.add_to(found := {}, table.contexts(tail), 1.0, 0.0)
    return found


def counted_by_hand(texts, tail):
    """Pitman-Yor smoothing over the texts that hold each n-gram, from the shortest context on."""
    found = {}
    for length in range(min(len(tail), LONGEST_CONTEXT) + 1):
        context = tail[len(tail) - length :]
        counts = Counter(
            token
            for text in texts
            for token in {text[at] for at in range(length, len(text)) if text[at - length : at] == context}
        )
        if not (total := counts.total()):
            break
        backoff = (prior.DISCOUNT * len(counts) + prior.STRENGTH) / (total + prior.STRENGTH)
        found = {token: backoff * chance for token, chance in found.items()}
        for token, count in counts.items():
            found[token] = found.get(token, 0) + (count - prior.DISCOUNT) / (total + prior.STRENGTH)
        if total == 1:
            break
    return found


@pytest.mark.parametrize("seed", range(8))
def test_the_table_gives_what_counting_by_hand_does(seed):
    rng = random.Random(seed)
    size = rng.choice([2, 3, 7])
    texts = [rng.choices(range(size), k=rng.randrange(40)) for _ in range(rng.choice([1, 30]))]
    table = Prior(count_ngrams(texts, size))
    for _ in range(30):
        tail = rng.choices(range(size + 1), k=rng.randrange(9))
        assert chances(table, tail) == pytest.approx(counted_by_hand(texts, tail), abs=1e-6)


def test_only_the_commonest_followers_are_kept_the_likeliest_first():
    table = Prior(count_ngrams([[99, token] for token in range(20) for _ in range(token + 1)], 100))
    assert list(chances(table, [99]))[: prior.MOST_FOLLOWERS] == list(range(19, 19 - prior.MOST_FOLLOWERS, -1))


def test_a_token_that_the_model_lacks_is_never_proposed_and_breaks_the_text():
    table = Prior(count_ngrams([[1, 50, 2, 1, 50, 3]] * 3, 10))
    assert set(chances(table, [1])) == set(chances(table, [1, 50])) == {1, 2, 3}
    assert table.contexts([1]) == table.contexts([50]) == [0]


@pytest.mark.parametrize("texts", [[], [[]], [[70, 80]]])
def test_no_text_gives_no_guesses(texts):
    assert chances(Prior(count_ngrams(texts, 10)), [1, 2]) == {}


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", str(tmp_path / "cache"))
    made = []
    monkeypatch.setattr(prior, "count_ngrams", lambda *args: made.append(args) or count_ngrams(*args))
    return made


def test_a_table_is_built_once_for_each_tokenizer_and_text_and_again_if_damaged(tmp_path, tiny_llama, builds):
    snapshot, corpus = TokenizerSnapshot.of(tiny_llama), tmp_path / "text.xz"
    corpus.write_bytes(lzma.compress(b'"abcabc"\n'))
    *tail, following = snapshot.open().encode("abc")
    first = chances(load_prior(snapshot, 259, corpus), tail)
    assert max(first, key=first.get) == following
    assert chances(load_prior(snapshot, 259, corpus), tail) == first and len(builds) == 1

    [entry] = (tmp_path / "cache").glob("prior-*")
    entry.write_bytes(entry.read_bytes()[:-30] + bytes(30))
    assert chances(load_prior(snapshot, 259, corpus), tail) == first and len(builds) == 2

    load_prior(snapshot, 260, corpus)
    load_prior(snapshot._replace(digest=b"another"), 260, corpus)
    corpus.write_bytes(lzma.compress(b'"abdabd"\n'))
    assert chances(load_prior(snapshot, 259, corpus), tail) != first and len(builds) == 5


def test_it_works_where_nothing_can_be_written(tmp_path, tiny_llama, builds):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert chances(load_prior(TokenizerSnapshot.of(tiny_llama), 259), [40])


def test_the_shipped_text_is_small_and_knows_prose_code_and_reasoning():
    assert CORPUS.stat().st_size <= 2_000_000
    assert all(isinstance(json.loads(line), str) for line in lzma.decompress(CORPUS.read_bytes()).splitlines())
    table, tokenizer = load_prior(snapshot := TokenizerSnapshot.of(SMALL), 49152), snapshot.open()
    for start, following in [
        ("On the other", " hand"),
        ('if __name__ == "__', "main"),
        ("Okay, the user is", " asking"),
    ]:
        found = chances(table, tokenizer.encode(start))
        assert tokenizer.decode([max(found, key=found.get)]) == following
