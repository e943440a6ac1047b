"""`draftwood serve`."""

import argparse
import asyncio
import logging
import math
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from draftwood.commands import serve_flags as flags
from draftwood.commands.config_file import fill_from_file
from draftwood.commands.engine_flags import engine_settings
from draftwood.commands.serve_flags import add_arguments
from draftwood.server.cluster.launch import launch
from draftwood.server.engine_client.backend import Backend
from draftwood.server.engine_client.process import Spawned, head_start
from draftwood.server.engine_client.supervisor import Supervisor
from draftwood.server.engine_client.worker import SLOW_IMPORTS, load_engine
from draftwood.server.http.listener import listen
from draftwood.server.settings import CaptureTraffic, ServerConfig
from draftwood.spec.config import EngineConfig
from draftwood.spec.datasets.traffic import TrafficWriter
from draftwood.spec.errors import UserError
from draftwood.spec.text.lora_tokenizers import pickled_with_loras
from draftwood.spec.text.snapshot import TokenizerSnapshot
from draftwood.spec.utils.sources import pin_commits, tokenizer_source
from draftwood.training.learning.folder import LearnFolder
from draftwood.training.learning.host import LearningHost, open_tap
from draftwood.training.learning.settings import LearnConfig

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    if args.config:
        fill_from_file(args, args.config, add_arguments)
    engine = EngineConfig(**engine_settings(args))
    config = flags.server_config(args, engine)
    learn = flags.learn_config(args, engine)
    with (
        listen(config.host, config.port) as listener,
        open_capture(args, engine) as capture,
        LearnFolder(learn.folder).held() if learn else nullcontext(),
        nullcontext() if flags.cluster_config(args).needs_ray else head_start(*SLOW_IMPORTS, config=engine) as spawned,
    ):
        from draftwood.server.http.lifecycle import serve  # slow, so after the mistakes that can be reported at once

        for note in [*args.notes, *flags.idle_flags(args)]:
            log.info("%s", note)
        backend, learning = choose_backend(args, engine, learn, spawned), LearningHost(learn) if learn else None
        tokenizer = partial(pickled_tokenizer, args, engine, spawned)
        asyncio.run(serve(config, listener, backend, partial(pin_commits, engine), tokenizer, capture, learning))


def choose_backend(
    args: argparse.Namespace, engine: EngineConfig, learn: LearnConfig | None, spawned: Spawned | None
) -> Backend:
    if (cluster := flags.cluster_config(args)).needs_ray:
        port = ServerConfig.port if args.port is None else args.port
        return launch(cluster, engine, f"draftwood-{socket.gethostname()}-{port or os.getpid()}")
    return Supervisor(load_engine, engine, partial(open_tap, learn) if learn else None, spawned)


@contextmanager
def open_capture(args: argparse.Namespace, engine: EngineConfig) -> Iterator[CaptureTraffic | None]:
    max_mb = flags.CAPTURE_MAX_MB if args.capture_max_mb is None else args.capture_max_mb
    if not 0 < max_mb < math.inf:
        raise UserError(f"capture_max_mb must be above 0, not {max_mb}")
    if args.capture is None:
        yield None
        return
    with closing(TrafficWriter(args.capture.expanduser(), engine.model, int(max_mb * 2**20))) as writer:
        yield writer.record


def pickled_tokenizer(args: argparse.Namespace, engine: EngineConfig, spawned: Spawned | None) -> bytes:
    """transformers' `AutoTokenizer` imports torch, which would cost the front end 235 MB, and what it returns does not.

    So unless it is cached, the engine's process loads it, or with replicas a process that ends at once.
    """

    def elsewhere(job: Callable[[], bytes]) -> bytes:
        with nullcontext(spawned) if spawned else head_start() as process:
            return process.run(job)

    template = args.chat_template, bool(args.allow_special_tokens), args.default_chat_template_kwargs
    if engine.lora_modules:
        return elsewhere(partial(pickled_with_loras, engine, *template))
    return TokenizerSnapshot.of(tokenizer_source(engine), *template, run=elsewhere).pickled
