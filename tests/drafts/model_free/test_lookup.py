import math
from dataclasses import replace

import pytest

from draftwood.drafts.model_free import lookup
from draftwood.drafts.model_free.lookup import LookupDrafter
from draftwood.drafts.model_free.ngram import NgramDrafter
from draftwood.drafts.model_free.prior import Prior, count_ngrams
from draftwood.spec.scheduling.request import Request
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import RankedTree
from draftwood.spec.speculation.tree import Tree
from draftwood.spec.text.tokenizer import Tokenizer
from tests.engines import answer, drive, make_engine
from tests.models import SMALL
from tests.spec.speculation.test_controller import INFO


def drafter_of(*texts):
    return LookupDrafter(Prior(count_ngrams(texts, 100)))


def sequence_of(*tokens):
    return Sequence(Request(id="", prompt=list(tokens), max_tokens=10**6), INFO)


def guesses(drafter, sequence, floor=0.0):
    tree = Tree(sequence, 64, 63)
    tree.floor = floor
    return [proposal.token for proposal in drafter.expand([tree.root])[0]]


def verify(drafter, sequence, rejected, tokens, logits=(0.0,)):
    """One step, in which the target gives these tokens after a node that it rejects."""
    tree = Tree(sequence, 64, 63)
    drafter.expand([tree.root])
    nodes = [tree.root.token, rejected], [0b01, 0b11]
    drafter.recycle([RankedTree(sequence, tree.position, *nodes, [[], tokens], [[], list(logits)])])


def test_a_long_copy_beats_the_prior_and_the_prior_beats_a_short_one():
    drafter = drafter_of(*[[1, 2, 3, 4]] * 5)
    assert guesses(drafter, sequence_of(3, 9, 1, 2, 3))[:2] == [4, 9]
    assert guesses(drafter, sequence_of(5, 6, 7, 8, 1, 2, 3, 9, 5, 6, 7, 8, 1, 2, 3))[:2] == [9, 4]


def test_a_rejected_row_guesses_for_its_token_and_its_position_in_its_own_request_only():
    drafter, sequence = drafter_of(), sequence_of(1, 2)
    verify(drafter, sequence, 7, [8, 9], [3.0, 2.0])
    sequence.append(3)
    assert guesses(drafter, sequence) == [8, 9]
    sequence.append(4)
    assert guesses(drafter, sequence) == []
    sequence.append(7)
    assert guesses(drafter, sequence) == [8, 9]
    assert guesses(drafter, sequence_of(1, 2, 7)) == []


def test_nothing_is_kept_of_a_request_even_if_its_rows_come_after_its_end():
    drafter, sequence = drafter_of(), sequence_of(1, 2)
    drafter.expand([Tree(sequence).root])
    drafter.release(sequence)
    drafter.recycle([RankedTree(sequence, 1, [2], [1], [[5]], [[0.0]])])
    assert not drafter.recycled and not drafter.texts


def test_a_long_request_keeps_only_so_many_rows(monkeypatch):
    monkeypatch.setattr(lookup, "MOST_PAIRS", 20)
    drafter, sequence = drafter_of(), sequence_of(1, 2)
    for token in range(100, 300):
        verify(drafter, sequence, token, [5])
    assert 0 < len(drafter.recycled[sequence].by_token) <= 22


@pytest.mark.parametrize("logits", [[math.nan, 0], [0, math.nan], [math.inf, 0], [-math.inf] * 2, [1e30, -1e30]])
def test_any_logits_give_chances(logits):
    assert all(0 < chance <= 1 for _, chance in lookup.likeliest([1, 2], logits))


def test_where_rows_are_dear_it_only_copies_and_asks_for_no_rows():
    drafter, tree = drafter_of(*[[1, 2, 3, 4]] * 5), Tree(sequence_of(3, 9, 1, 2, 3), 64, 63)
    tree.floor = 0.7
    assert [proposal.token for proposal in drafter.expand([tree.root])[0]] == [9]
    assert not tree.recycles


def test_it_yields_more_than_copying_does_and_the_same_bits():
    engine = make_engine(SMALL, draft="lookup", quantize="int8", tree_rows=8, kv_cache_gb=0.01, max_model_len=256)
    prompt = Tokenizer.load(SMALL).encode_chat([{"role": "user", "content": "Why do people keep diaries?"}])
    request, drafters = Request(id="a", prompt=prompt, max_tokens=48, logprobs=1), engine.drafter_set.drafters
    mixed, mixed_steps = drive(engine, [request])
    drafters[:] = [NgramDrafter()]
    copied, copied_steps = drive(engine, [request])
    assert (mixed["a"].tokens, mixed["a"].logprobs) == (copied["a"].tokens, copied["a"].logprobs)
    assert len(mixed_steps) < 0.85 * len(copied_steps)


def test_an_earlier_request_changes_no_guess(tiny_llama):
    request = Request(id="a", prompt=[40, 41, 42], max_tokens=30, ignore_eos=True)

    def first_guesses(*earlier):
        engine = make_engine(tiny_llama, draft="lookup", tree_rows=4)
        for other in earlier:
            answer(engine, other)
        engine.add(request)
        engine.step()
        return engine.drafter_set.drafters[-1].expand([Tree(engine.sequences["a"]).root])

    assert first_guesses(replace(request, id="b")) == first_guesses() != [[]]
