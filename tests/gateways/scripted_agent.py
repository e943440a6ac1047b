"""The scripted engine, for clients that cannot send a script: it reasons, makes one call, and repeats the result."""

import re
import sys
from dataclasses import replace

from draftwood.spec.text.tokenizer import Tokenizer
from tests.server import scripted
from tests.server.conftest import TEMPLATE
from tests.server.running import serve

RESULT = re.compile(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", re.DOTALL)


class ScriptedAgent(scripted.ScriptedEngine):
    """A user's message gives the call to make, as the model would write it. Without one it asks for the weather."""

    def __init__(self, config):
        scripted.MAX_MODEL_LEN = 1 << 17
        super().__init__(config)
        self.tokenizer = Tokenizer.load(scripted.MODEL)

    def add(self, request):
        prompt = self.tokenizer.decode(request.prompt, False)
        asked = re.search(r"Make this call: (.*?) Then", prompt)
        call = asked[1] if asked else '{"name": "weather", "arguments": {"city": "Oslo"}}'
        result = RESULT.search(prompt)
        script = (
            f"<think>Hm.</think>It said: {result[1]}" if result else f"<think>Ask.</think><tool_call>{call}</tool_call>"
        )
        super().add(replace(request, prediction=self.tokenizer.encode(script, False)))


def scripted_agent(key):
    command = [sys.executable, "-c", "from tests.gateways.scripted_agent import main; main()"]
    flags = ["--served-model-name", "smol", "--chat-template", TEMPLATE]
    return serve(scripted.MODEL, *flags, key=key, command=command)


def main():
    scripted.ScriptedEngine = ScriptedAgent
    scripted.main()
