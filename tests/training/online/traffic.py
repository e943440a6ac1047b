"""Traffic through an engine and its tap, as the engine's process runs it."""

import random

from draftwood.spec.outputs import Output
from draftwood.spec.scheduling.request import Request
from draftwood.training.online.settings import LearnConfig
from draftwood.training.online.tap import TrafficTap
from tests.server.running import wait_until


def requests(count, seed=0, **options):
    rng, options = random.Random(seed), {"max_tokens": 40, "ignore_eos": True} | options
    return [Request(id=f"{seed}-{n}", prompt=rng.choices(range(70, 78), k=12), **options) for n in range(count)]


def tapped(engine, folder, **settings):
    folder.mkdir(exist_ok=True)
    config = LearnConfig(folder=folder, engine=engine.config, **{"general_answers": 4} | settings)
    return config, TrafficTap(config, engine)


def run(engine, tap, batch):
    """Returns the outputs by id, once what was recorded is on the disk."""
    outputs = {request.id: Output(request.id) for request in batch}
    for request in batch:
        engine.add(tap.admit(request))
    while not engine.idle:
        tap.after_step(step := engine.step())
        for output in step.outputs:
            outputs[output.request_id].extend(output)
    wait_until(lambda: not tap.writer.unwritten_bytes)
    return outputs
