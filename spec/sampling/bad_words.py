"""Keeping runs of tokens out of the output. As in vLLM, a run's last token is banned wherever the rest precede it."""

from collections import defaultdict, deque
from collections.abc import Iterable


class BadWords:
    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self.endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            self.endings[word[:-1]].append(word[-1])
        self.lengths = set(map(len, self.endings))
        self.recent: deque[int] = deque(maxlen=max(self.lengths))

    def advance(self, token: int) -> None:
        self.recent.append(token)

    def banned(self, path: tuple[int, ...] = ()) -> list[int]:
        """The tokens that may not follow the output so far, and then `path`."""
        said = (*self.recent, *path)
        tails = (said[len(said) - length :] for length in self.lengths if length <= len(said))
        return [token for tail in tails for token in self.endings.get(tail, ())]
