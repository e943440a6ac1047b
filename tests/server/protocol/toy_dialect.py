"""A server that registers the dialect which docs/extending.md gives as its example."""

import re
import sys
from pathlib import Path

COMMAND = [sys.executable, "-c", "from tests.server.protocol.toy_dialect import main; main()"]
PAGE = Path(__file__).parents[3] / "docs" / "extending.md"


def main():
    """Over the scripted engine, with keep-alives that a test can wait for."""
    from draftwood.server.http import responses
    from draftwood.server.protocol.dialects import DIALECTS
    from tests.server import scripted

    example = {"__name__": __name__}
    exec(re.search(r"## An API dialect.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], example)
    DIALECTS.append(example["Toy"])
    responses.KEEP_ALIVE_S = 0.01
    scripted.main()
