"""The numbered list of what the target answers. It is the same in every process, and after a restart."""

import hashlib
import itertools
import json
import operator
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from draftwood.drafts.files.trained_prompts import prompt_digests
from draftwood.spec.datasets.conversation import Conversation
from draftwood.spec.datasets.prompts import encode_prompts
from draftwood.spec.errors import UserError
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.training.recipe import Recipe

# Left to itself, a model asks the same few things. An opening word or two spreads its questions out.
OPENINGS = (
    "|What|What is|Why|How do I|How many|Who|When|Where|Which|Can you|Please|I need|I am|My|Explain|Describe|List|"
    "Compare|Write a|Write a story|Write an email|Write a function|Write a Python|Create|Give me|Suggest|Tell me|"
    "Summarize the following|Translate|Rewrite|Solve|Calculate|If|A|Given|Imagine|Pretend|Here is|In"
)
OWN_PROMPT_TOKENS = 96
SLOT = "\ue000"  # marks where the user's text goes in a rendered template


class Jobs:
    """The given prompts, shuffled and without repeats, then any that the target writes. The first few are held out."""

    def __init__(self, given: Sequence[Conversation], tokenizer: Tokenizer, recipe: Recipe, use_answers: bool) -> None:
        self.tokenizer, self.recipe, self.use_answers = tokenizer, recipe, use_answers
        keys = {_identity(conversation): conversation for conversation in given}
        self.given = random.Random(recipe.seed).sample(list(keys.values()), len(keys))
        self.endless = recipe.write_prompts or not given
        if not self.endless and len(self.given) < 2:
            raise UserError("distilling needs at least two different prompts, since one is held out")
        if use_answers and not any(conversation.answered for conversation in given):
            raise UserError("--use-answers needs prompts that come with answers, and these have none")
        self.held_out = recipe.held_out_prompts
        if not self.endless:
            self.held_out = max(1, min(self.held_out, len(self.given) // 10))
        self._by_identity = keys
        self.digest = self.digest_with(use_answers)
        self.prompt_lengths: dict[int, int] = {}  # of each given prompt that the target can take
        self.prompt_digests: dict[int, set[str]] = {}

    def digest_with(self, use_answers: bool) -> str:
        digest = hashlib.sha256()
        for key, conversation in self._by_identity.items():
            digest.update(json.dumps([key, use_answers and [conversation.answer, conversation.answer_tokens]]).encode())
        return digest.hexdigest()[:16]

    def check(self, model: str, vocab_size: int) -> None:
        """Find the prompts to skip before any work is done. They keep their numbers."""
        for job, tokens in encode_prompts(self.given, self.tokenizer, model, vocab_size):
            self.prompt_lengths[job] = len(tokens)
            self.prompt_digests[job] = prompt_digests(self.given[job].user_texts, tokens)

    def numbers(self) -> Iterator[int]:
        yield from self.prompt_lengths
        if self.endless:
            yield from itertools.count(len(self.given))

    def template_opening(self) -> str:
        """What comes before the user's first words."""
        frame = self.tokenizer.render_chat([{"role": "user", "content": SLOT}]) if self.tokenizer.chat_template else ""
        return frame.partition(SLOT)[0]

    def ask(self, job: int) -> Request:
        """Have the target write a prompt, by carrying on in the user's turn."""
        text = self.template_opening() + self._opening(job)
        prompt = self.tokenizer.encode(text or "\n", add_special_tokens=not self.tokenizer.chat_template)
        sampling = SamplingParams(temperature=1.0, min_p=0.02, seed=self._seed(job))
        return Request(id=f"ask-{job}", prompt=prompt, max_tokens=OWN_PROMPT_TOKENS, min_tokens=3, sampling=sampling)

    def written(self, job: int, tokens: list[int]) -> Conversation:
        """The prompt that came of `ask`."""
        text = self._opening(job) + self.tokenizer.decode(tokens)
        return Conversation([{"role": "user", "content": text.strip() or "Hello"}])

    def answer(self, job: int, conversation: Conversation, positions: int) -> tuple[Request, int]:
        """The request that gives a prompt's answer with its labels, and the position where that answer starts."""
        recipe, prompt = self.recipe, conversation.encode(self.tokenizer)
        answer = conversation.encode_answer(self.tokenizer)[: positions // 2] if self.use_answers else []
        answer_room = len(answer) or min(recipe.max_answer_tokens, positions // 2)
        if (excess := len(prompt) + answer_room + 1 - positions) > 0:  # both ends of a template matter
            half = (len(prompt) - excess) // 2
            prompt = prompt[:half] + prompt[half + excess :]
        opening = max(0, self._opening_tokens(conversation, prompt) - 1)
        temperature = 0.0 if job < self.held_out else recipe.temperatures[job % len(recipe.temperatures)]
        return Request(
            id=f"answer-{job}",
            prompt=prompt + answer,
            max_tokens=0 if answer else answer_room,
            sampling=SamplingParams(temperature=temperature, min_p=0.02, seed=self._seed(job)),
            logprobs=recipe.label_tokens,
            prompt_logprobs=recipe.label_tokens,
            prompt_logprobs_start=max(opening, len(prompt) - 1 - recipe.prompt_labels),
            max_cached_tokens=opening,  # a cached prefix is not computed, so it gives no states
        ), len(prompt)

    def _opening_tokens(self, conversation: Conversation, prompt: list[int]) -> int:
        """How much of the prompt comes before the user's first words. Many share it, and nobody wants it guessed."""
        system = itertools.takewhile(lambda message: message["role"] == "system", conversation.messages)
        try:
            frame = replace(conversation, messages=[*system, {"role": "user", "content": SLOT}], prompt_tokens=[])
            tokens = frame.encode(self.tokenizer)
        except UserError:  # the template may insist on a system turn
            return 0
        return sum(itertools.takewhile(bool, map(operator.eq, tokens, prompt)))

    def _seed(self, job: int) -> int:
        return (self.recipe.seed << 32 | job) % 2**63

    def _opening(self, job: int) -> str:
        return random.Random(self._seed(job)).choice(OPENINGS.split("|"))


def _identity(conversation: Conversation) -> str:
    """Stored runs and shards know their prompts by a digest of these, so the spelling must not change."""
    fields = ("role", "content", "tool_calls", "tool_call_id")
    messages = [{name: message[name] for name in fields if name in message} for message in conversation.messages]
    switches = [conversation.chat_template_kwargs] if conversation.chat_template_kwargs else []
    return json.dumps([messages, conversation.prompt_tokens, *conversation.tools, *switches])
