import pytest
from llguidance import LLMatcher

from draftwood.spec.errors import RequestError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.sampling.grammar import Grammars


def test_a_grammar_is_compiled_again_once_a_copy_of_it_has_failed(tiny_llama):
    grammars, digits = Grammars(Checkpoint.open(tiny_llama)), LLMatcher.grammar_from_regex("[0-9]+")
    first, failing = grammars.start(digits), grammars.start(digits)
    assert failing.failed is first.failed
    failing.advance(int((~failing.allowed()).nonzero()[-1]))
    with pytest.raises(RequestError):
        failing.allowed()
    later = grammars.start(digits)
    assert later.failed is not first.failed
    assert later.allowed().equal(first.allowed())
