"""Takes the provider's name, such as `anthropic`."""

import asyncio
import sys

from common import INSTRUCTIONS, MODEL, QUESTION, report, weather
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta

pieces = []


async def collect(context, events):
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                pieces.append(text)


agent = Agent(f"{sys.argv[1]}:{MODEL}", instructions=INSTRUCTIONS, tools=[weather], model_settings={"temperature": 0})
result = asyncio.run(agent.run(QUESTION, event_stream_handler=collect))
report("".join(pieces), result.output)
