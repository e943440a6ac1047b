"""`draftwood generate`."""

import argparse
import io
import sys

from draftwood.commands.engine_flags import add_engine_flags, engine_settings
from draftwood.llm import LLM
from draftwood.server.protocol.bodies import GenerateBody
from draftwood.server.protocol.json_body import convert
from draftwood.spec.errors import UserError

OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument_group("request").add_argument
    add("-p", "--prompt", metavar="TEXT", help="what to answer (default: standard input)")
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    framing.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the model's own")
    add("--max-tokens", type=int, default=512, help="(default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="(default: 0, the likeliest token each time)")
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--min-p", type=float)
    add("--seed", type=int)
    add("--stop", action="append", metavar="TEXT", help="end the answer before this text; may be repeated")


def run(args: argparse.Namespace) -> None:
    text = read_prompt(args.prompt)
    options = {name: getattr(args, name) for name in OPTIONS}
    convert(options, GenerateBody)  # report a wrong option before the model is loaded
    llm = LLM(chat_template=args.chat_template, **engine_settings(args))
    messages = [{"role": "system", "content": args.system}] if args.system is not None else []
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that not every terminal's encoding has
    for piece in llm.stream(text if args.raw else [*messages, {"role": "user", "content": text}], **options):
        print(piece, end="", flush=True)
    print()


def read_prompt(given: str | None) -> str:
    try:
        if given is None and not sys.stdin.isatty():
            given = sys.stdin.buffer.read().decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
        if given and given.encode():
            return given
    except UnicodeError:
        raise UserError("the prompt is not UTF-8 text") from None
    raise UserError('there is no prompt; give one with --prompt "TEXT" or on standard input')
