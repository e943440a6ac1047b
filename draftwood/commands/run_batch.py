"""`draftwood run-batch`."""

import argparse
import asyncio
import io
import logging
import os
import signal
import socket
import sys
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from draftwood.commands import serve
from draftwood.commands import serve_flags as flags
from draftwood.commands.arguments import given_values
from draftwood.commands.config_file import fill_from_file
from draftwood.commands.engine_flags import add_engine_flags, add_lora_flags, engine_settings
from draftwood.commands.vllm_flags import add_vllm_flag, add_vllm_flags, needless, only
from draftwood.server.batch import remote
from draftwood.server.batch.identity import Identity
from draftwood.server.batch.results import ResultFile
from draftwood.server.batch.rows import PromptOptions, Rows
from draftwood.server.batch.runner import BatchRunner
from draftwood.server.engine_client.process import head_start
from draftwood.server.http.listener import listen
from draftwood.server.protocol.bodies import GenerateBody
from draftwood.server.protocol.json_body import convert
from draftwood.server.service import Service
from draftwood.server.settings import ServerConfig
from draftwood.server.startup import run_backend
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.utils.sources import pin_commits

log = logging.getLogger(__name__)

OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")
SETTINGS = ("chat_template", "default_chat_template_kwargs", "allow_special_tokens", "sampling_defaults")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.conflict_handler = "resolve"  # --seed is needless to a server, and here it is the prompts'
    add = parser.add_argument_group("batch").add_argument
    add("-i", "--input-file", metavar="IN", help="requests in OpenAI's batch format, or prompts: a file, a URL or -")
    add("-o", "--output-file", metavar="OUT", help="a file or a URL for the results; repeat the command to carry on")
    add("--output-tmp-dir", type=Path, metavar="DIR", help="where results wait to go to a URL (default: here)")
    add("--encoding", help="of the input, such as cp1252 (default: UTF-8 for JSON Lines, and otherwise detected)")
    add("--config", type=Path, metavar="FILE", help="these flags in TOML, YAML or JSON; the command line wins")
    flags.add_request_flags(add)
    add("--enable-metrics", action="store_true", default=None, help="serve /metrics while the batch runs")
    add("--host", "--url", help=f"the address for that (default: {ServerConfig.host})")
    add("--port", dest="metrics_port", type=int, metavar="PORT", help=f"and its port (default: {ServerConfig.port})")
    add_engine_flags(parser)
    add_lora_flags(parser)
    flags.add_cluster_flags(parser)
    add_vllm_flags(parser)
    add_vllm_flag(parser, "--response-role=", partial(only, ("assistant",), "answers are the assistant's"))
    add_vllm_flag(parser, "--enable-force-include-usage", partial(needless, "every result has its usage"))
    add = parser.add_argument_group("plain prompts; the defaults are the server's").add_argument
    add("--system", metavar="TEXT", help="a system message, for rows that have none")
    add("--raw", action="store_true", default=None, help="continue each prompt as it is, without the chat template")
    for name in OPTIONS[:-1]:
        add(f"--{name.replace('_', '-')}", type=int if name in ("max_tokens", "top_k", "seed") else float)
    add("--stop", action="append", metavar="TEXT", help="end each answer before this text; may be repeated")
    # With port 0, its replicas cannot take the place of a server's on a shared cluster.
    parser.set_defaults(port=0, api_key=[], learn=None, capture=None, response_store_mb=0)


def run(args: argparse.Namespace) -> int:
    if args.config:
        fill_from_file(args, args.config, add_arguments)
    if not (args.input_file and args.output_file) or args.output_file == "-":
        raise UserError("name the input with -i, and a file for the results with -o")
    engine = EngineConfig(**engine_settings(args))
    config = flags.server_config(args, engine)
    advisor = config.advisor._replace(remedies={})  # those are commands for a server
    config = replace(config, max_queue=config.max_num_seqs, advisor=advisor)
    with ExitStack() as stack:
        rows, source = open_input(args, stack)
        results = stack.enter_context(closing(ResultFile(output_path(args), source)))
        listener = stack.enter_context(listen(config.host, metrics_port(args))) if args.enable_metrics else None
        starting = head_start(*serve.SLOW_IMPORTS, config=engine)
        spawned = None if flags.cluster_config(args).needs_ray else stack.enter_context(starting)
        plain = Counter(row.plain for row in results.match(rows, identity_of(args, engine)))
        check_prompt_flags(args, plain[True], plain[False])
        for note in [*args.notes, *flags.idle_flags(args)]:
            log.info("%s", note)
        log.info("%s has answers to %d of %d rows", results.name, results.total - results.missing, results.total)
        failed = 0
        if results.missing:
            backend = serve.choose_backend(args, engine, None, spawned)
            runner = BatchRunner(Service(config, backend), results)
            tokenizer = partial(serve.pickled_tokenizer, args, engine, spawned)
            if stopped := asyncio.run(until_signal(answer_all(runner, tokenizer, listener))):
                log.warning(
                    "stopped with %d of %d rows done; repeat the command to carry on", runner.done, results.total
                )
                return 128 + stopped
            failed = runner.failed
        results.finish()
        if failed == results.total:
            raise UserError(f"every row failed; the first is {runner.first_failure[1]}")
        if failed:
            log.warning("%d of %d rows failed; the first is %s", failed, results.total, runner.first_failure[1])
        if remote.is_url(args.output_file):
            remote.upload(results.name, args.output_file)
            results.name.unlink()
    return 0


def open_input(args: argparse.Namespace, stack: ExitStack) -> tuple[Rows, BinaryIO | None]:
    """The rows, and their file if it is local. What cannot be read twice is kept in memory, and not on disk."""
    options = PromptOptions(given_values(args, OPTIONS), args.system, bool(args.raw))
    convert(options.fields, GenerateBody)  # report a wrong option before the model is loaded
    if args.raw and args.system is not None:
        raise UserError("--system has no effect with --raw")
    if remote.is_url(name := args.input_file):
        return Rows(io.BytesIO(remote.download(name)), Path(remote.public_part(name)), options, args.encoding), None
    try:
        file = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).expanduser().open("rb"))
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from None
    data = file if name != "-" and file.seekable() else io.BytesIO(file.read())
    return Rows(data, Path("standard input" if name == "-" else name), options, args.encoding), file


def output_path(args: argparse.Namespace) -> Path:
    if remote.is_url(args.output_file):
        return (args.output_tmp_dir or Path()).expanduser() / remote.staging_name(args.output_file)
    if args.output_tmp_dir:
        log.warning("--output-tmp-dir has no effect unless the output is a URL")
    return Path(args.output_file).expanduser()


def metrics_port(args: argparse.Namespace) -> int:
    port = ServerConfig.port if args.metrics_port is None else args.metrics_port
    if not 0 <= port <= 65535:
        raise UserError(f"port must be between 0 and 65535, not {port}")
    return port


def identity_of(args: argparse.Namespace, engine: EngineConfig) -> Identity:
    pin_commits(engine)
    settings = given_values(args, SETTINGS)
    if args.chat_template and os.path.isfile(template := os.path.expanduser(args.chat_template)):
        settings["chat_template"] = Path(template).read_text(errors="replace")
    return Identity(engine, settings)


def check_prompt_flags(args: argparse.Namespace, prompts: int, requests: int) -> None:
    """vLLM's command lines often have --seed, so that one is never refused."""
    for name in given_values(args, (*OPTIONS, "system", "raw")) if requests else ():
        text = f"--{name.replace('_', '-')} has no effect on rows in the batch format, which set their own fields"
        if not prompts and name != "seed":
            raise UserError(text)
        log.warning("%s", text)


async def answer_all(runner: BatchRunner, tokenizer: Callable[[], bytes], listener: socket.socket | None) -> None:
    opened, service = asyncio.Event(), runner.service

    def on_open(about: str) -> None:
        log.info("running the batch with %s", about)
        opened.set()

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_backend(service, lambda: None, tokenizer, on_open))]
            tasks += [group.create_task(serve_metrics(service, listener))] if listener else []
            await opened.wait()
            await runner.run()
            for task in tasks:
                task.cancel()
    except ExceptionGroup as failures:
        error: Any = failures
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None


async def until_signal(work: Coroutine[Any, Any, None]) -> int:
    """The signal that ended it, or 0."""
    task, stopped = asyncio.create_task(work), [0]

    def stop(number: int) -> None:
        stopped.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    return stopped[-1] if task.cancelled() else task.result() or 0


async def serve_metrics(service: Service, listener: socket.socket) -> None:
    from aiohttp import web

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=service.metrics.render(), headers={"content-type": "text/plain; version=0.0.4"})

    (app := web.Application()).router.add_get("/metrics", metrics)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    try:
        await (site := web.SockSite(runner, listener)).start()
        log.info("the metrics are at %s/metrics", site.name)
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
