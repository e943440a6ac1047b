"""The `draftwood` command."""

import argparse
import importlib
import sys

from draftwood import __version__
from draftwood.commands.arguments import add_log_flag, normalize_arguments, parse_arguments
from draftwood.server.logs import configure_logging, set_log_level
from draftwood.spec.errors import UserError
from draftwood.verify_kernels.errors import UnsupportedError

COMMANDS = {
    "serve": "serve a model over OpenAI's API",
    "chat": "talk to a model or a server, with drafted tokens coloured",
    "generate": "complete one prompt",
    "run-batch": "answer a file of requests or prompts, and carry on after a kill",
    "distill": "train a draft for a model",
    "drafts": "list, inspect and publish drafts",
    "export": "write a draft for vLLM, SGLang, speculators or llama.cpp",
    "eval": "measure a draft's acceptance, or a quantised model's quality",
    "bench": "load-test any OpenAI-compatible server",
    "plan": "say how many stages, ranks or replicas are needed",
    "dashboard": "create or update the W&B workspace",
    "selftest": "check the kernels on this device",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="draftwood", description="An LLM server built around speculative decoding.")
    parser.add_argument("--version", "-V", action="version", version=f"draftwood {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:  # importing the others would cost seconds
            module = importlib.import_module(f"draftwood.commands.{name.replace('-', '_')}")
            module.add_arguments(command)
            add_log_flag(command)
    try:
        # Other commands keep standard output for their results.
        configure_logging(sys.stdout if argv[:1] == ["serve"] else sys.stderr if sys.stderr.isatty() else None)
        if not argv or argv[0] not in COMMANDS:
            parser.parse_args(argv)  # prints the help, the version or an error, and exits
            parser.error("the command must come first")
        words = normalize_arguments(argv[1:]) if argv[0] in ("serve", "run-batch") else argv[1:]
        args = parse_arguments(commands.choices[argv[0]], words)
        set_log_level(args.log_level)
        return module.run(args) or 0
    except (UserError, UnsupportedError, OSError) as error:
        print(f"draftwood: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
