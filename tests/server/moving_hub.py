"""A hub cache, read offline, with two commits of one model and a `main` that a test can move."""

import os

from tests.models import tiny_model

NAME = "org/moving"
OLD, NEW = "a" * 40, "b" * 40


class MovingHub:
    def __init__(self, folder, monkeypatch):
        self._repo = folder / "models--org--moving"
        for commit, spread in ((OLD, 0.2), (NEW, 0.4)):
            (snapshot := self._repo / "snapshots" / commit).mkdir(parents=True)
            tiny_model(snapshot, initializer_range=spread)
        (self._repo / "refs").mkdir()
        self.point("main", OLD)
        monkeypatch.setenv("HF_HUB_CACHE", os.fspath(folder))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def point(self, branch, commit):
        (self._repo / "refs" / branch).write_text(commit)


def fingerprint(server):
    """Differs between any two sets of weights."""
    return server.complete("Hello", max_tokens=4, temperature=0, logprobs=1).choices[0].logprobs.token_logprobs
