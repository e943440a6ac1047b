"""Looking at a server of several processes from outside."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil


def processes(server, word):
    """Those under the server whose command line holds the word."""
    found = []
    for child in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def gone(members):
    for member in members:
        with suppress(psutil.NoSuchProcess):
            if member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def body(number, prompt_tokens=20, max_tokens=16):
    """Odd numbers sample, and even ones are greedy."""
    prompt = [3 + (number * 31 + at * at) % 250 for at in range(prompt_tokens)]
    sampling = {"temperature": number % 2, "seed": number}
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 1, **sampling}


def stream(server, request):
    """The text and logprobs of a stream that must be whole."""
    choices = [frame["choices"][0] for frame in server.frames("/v1/completions", **request)]
    logprobs = [value for choice in choices for value in (choice["logprobs"] or {}).get("token_logprobs", [])]
    return "".join(choice["text"] for choice in choices), logprobs


def stream_all(server, requests, meanwhile=lambda: None):
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = [pool.submit(stream, server, request) for request in requests]
        meanwhile()
        return [answer.result() for answer in answers]
