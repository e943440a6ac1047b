import torch

from draftwood.cli import main
from draftwood.training.data.shards import Example
from draftwood.training.lookup import lookup_acceptance
from tests.training.commands import command


def example(prompt, answer):
    labels = torch.tensor(answer)[:, None]
    return Example(torch.tensor(prompt + answer), torch.zeros(0), labels, torch.zeros(labels.shape))


def test_lookup_gains_a_whole_chain_on_a_copy_and_nothing_on_new_text():
    text = list(range(10, 30))
    assert lookup_acceptance([example(text, text)]).chain_tokens == 6
    assert lookup_acceptance([example([1, 2], text)]).chain_tokens == 1


def test_a_draft_that_is_no_better_than_lookup_gets_a_warning(target, prompts, draft, tmp_path, caplog):
    flags = "--prompts", prompts, "--data", draft.parent / "data", "--set", "structured_start=false"
    assert main(command(target, tmp_path, *flags, changes=["epochs=0.01"])) == 0
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "no better than lookup" in warning
