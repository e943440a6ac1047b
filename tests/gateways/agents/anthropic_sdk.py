import anthropic
from common import INSTRUCTIONS, MODEL, QUESTION, report, weather

runner = anthropic.Anthropic().beta.messages.tool_runner(
    model=MODEL,
    system=INSTRUCTIONS,
    messages=[{"role": "user", "content": QUESTION}],
    tools=[anthropic.beta_tool(weather)],
    max_tokens=500,
    stream=True,
    extra_body={"temperature": 0},
)
for stream in runner:
    streamed, message = "".join(stream.text_stream), stream.get_final_message()
report(streamed, message.content[-1].text)
