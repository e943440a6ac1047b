"""What each client program here is asked. They find the server through their library's usual variables."""

import json

MODEL = "smol"
INSTRUCTIONS = "Use the tool, and answer in one short sentence. /no_think"
QUESTION = "What is the weather in Oslo?"
cities = []


def weather(city: str) -> str:
    """Today's weather in a city."""
    cities.append(city)
    return "Sleet, 3 degrees"


def report(streamed, final):
    print(json.dumps({"cities": cities, "streamed": streamed, "final": final}))
