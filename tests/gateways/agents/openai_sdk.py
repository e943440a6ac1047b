import json

import openai
from common import INSTRUCTIONS, MODEL, QUESTION, report, weather

parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "name": "weather", "description": weather.__doc__, "parameters": parameters}]
client, items, previous = openai.OpenAI(), [{"role": "user", "content": QUESTION}], None
while items:
    with client.responses.stream(
        model=MODEL, instructions=INSTRUCTIONS, input=items, tools=tools, previous_response_id=previous, temperature=0
    ) as stream:
        streamed = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        response = stream.get_final_response()
    previous = response.id
    items = [
        {"type": "function_call_output", "call_id": item.call_id, "output": weather(**json.loads(item.arguments))}
        for item in response.output
        if item.type == "function_call"
    ]
report(streamed, response.output_text)
