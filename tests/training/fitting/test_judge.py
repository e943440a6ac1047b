import pytest
import torch

from draftwood.drafts.model_free.prior import Prior, count_ngrams
from draftwood.drafts.trainable import Depth
from draftwood.training.data.shards import Example, read_header, write_shard
from draftwood.training.fitting.judge import Guesser, Score, judge


@pytest.fixture
def answer(tmp_path):
    def store(prompt, answer, labels=None):
        labels, tokens = torch.tensor(labels or answer)[:, None], torch.tensor(prompt + answer)
        write_shard(
            path := tmp_path / "shard", {0: Example(tokens, torch.zeros(len(tokens) - 2, 1), labels, labels * 0.0)}
        )
        return read_header(path)[0]

    return store


def counting(batch, candidates, depths, keep_chains):
    """A draft that always guesses one more than the last token."""
    rows = batch.roots
    for _ in range(depths):
        going = keep_chains(Depth(rows, (candidates == batch.tokens[rows, None] + 1).float()))
        rows = rows[going & (batch.left[rows] > 0)] + 1


def test_lookup_gains_a_whole_chain_on_a_copy_and_nothing_on_new_text(answer):
    text = list(range(10, 30))
    assert judge(answer(text, text), None).chain_tokens == 6
    assert judge(answer([1, 2], text), None).chain_tokens == 1


def test_replayed_lookup_takes_the_steps_that_it_would_by_hand(answer):
    assert judge(answer([1, 2], [3, 4, 5, 6]), None).steps == [3]
    assert judge(answer([1, 2, 3, 4], [1, 2, 3, 4, 9, 8]), None).steps == [2]  # 2 3 4 are copied, 9 and 8 drawn
    assert judge(answer([1, 1], [1] * 20), None).steps == [4]  # a step gains at most 6


def test_what_the_prior_knows_counts_for_lookup(answer):
    text = list(range(10, 30))
    assert judge(answer([1, 2], text), None, prior=Prior(count_ngrams([text] * 3, 50))).chain_tokens == 6


def test_a_draft_and_lookup_carry_on_one_anothers_chains(answer):
    guesser, entries = Guesser(counting, torch.arange(50), 50), answer([3, 20, 9], [1, 2, 3, 20, 21, 22, 40])
    assert [judge(entries, *rest).steps for rest in ([None], [guesser, False], [guesser])] == [[5], [2], [1]]
    assert judge(entries, guesser, lookup=False).by_depth == pytest.approx([4 / 6, 2 / 4, 0, 0, 0])


def test_a_token_outside_the_scored_ones_is_guessed_only_if_the_prompt_has_it(answer):
    guesser = Guesser(counting, torch.arange(50), 10)
    assert [judge(answer(prompt, [30, 31]), guesser).by_depth[0] for prompt in ([1, 2], [1, 31])] == [0, 1]


def test_a_chain_ends_where_the_answer_leaves_the_targets_first_choice(answer):
    score = judge(answer([40, 41], [1, 2, 7, 8], labels=[1, 2, 3, 8]), Guesser(counting, torch.arange(50), 50))
    assert (score.by_depth[:3], score.steps) == ([1, 1, 0], [2])


def test_one_lucky_request_is_no_win():
    before = Score([], 400, [50] * 8)
    assert Score([], 400, [45] * 7 + [47]).beats(before)
    assert not Score([], 400, [50] * 7 + [5]).beats(before)
    assert not Score([], 4000, [499] * 8).beats(Score([], 4000, [500] * 8))
