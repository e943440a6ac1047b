import asyncio

from agents import Agent, ModelSettings, Runner, function_tool
from common import INSTRUCTIONS, MODEL, QUESTION, report, weather


async def main():
    settings = ModelSettings(temperature=0)
    agent = Agent("a", instructions=INSTRUCTIONS, model=MODEL, tools=[function_tool(weather)], model_settings=settings)
    result = Runner.run_streamed(agent, QUESTION)
    raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
    report("".join(event.delta for event in raw if event.type == "response.output_text.delta"), result.final_output)


asyncio.run(main())
