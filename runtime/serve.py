"""Serves a model over OpenAI's and Anthropic's HTTP interfaces."""

import argparse
import asyncio
import os
import socket
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec

from runtime.api.flags import Parser, add_flags, given, run_command
from runtime.checks import check_integer, check_number
from runtime.engine.config.options import EngineOptions
from runtime.garbage import collect_garbage_rarely


def _parser() -> Parser:
    parser = Parser("runtime.serve", __doc__)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--api-key",
        default=os.environ.get("OUTRIDER_API_KEY"),
        help="the key that callers must give, as a bearer token or as x-api-key; default: $OUTRIDER_API_KEY, or none",
    )
    parser.add_argument("--served-model-name", help="the model's name in calls; default: --model")
    parser.add_argument("--max-body-bytes", type=int, default=4 << 20, help="more is a 413 (default: %(default)s)")
    parser.add_argument(
        "--max-queued-seqs", type=int, default=1024, help="waiting or running; more is a 429 (default: %(default)s)"
    )
    parser.add_argument(
        "--max-call-logprobs", type=int, default=10**6, help="that one call could return (default: %(default)s)"
    )
    parser.add_argument(
        "--drain-seconds", type=float, default=30, help="for calls to finish after SIGTERM (default: %(default)s)"
    )
    add_flags(parser, EngineOptions, "engine")
    return parser


def _check(arguments: argparse.Namespace) -> None:
    check_integer("--port", arguments.port, 0, 65535)
    check_integer("--max-body-bytes", arguments.max_body_bytes, 1)
    check_integer("--max-queued-seqs", arguments.max_queued_seqs, 1)
    check_integer("--max-call-logprobs", arguments.max_call_logprobs, 1)
    check_number("--drain-seconds", arguments.drain_seconds, 0, 1e6)
    if arguments.api_key == "":
        raise ValueError("the API key is empty; leave it unset to serve without one")
    if not (find_spec("aiohttp") and find_spec("prometheus_client")):
        raise ValueError("the server needs its extra: pip install 'outrider[serve]'")


def _bind(host: str, port: int) -> socket.socket:
    """Binds the port, so that one in use fails before the model loads. The socket listens once the model is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def _run(arguments: argparse.Namespace) -> int:
    options = EngineOptions(**given(arguments, EngineOptions))
    _check(arguments)
    # Imported only now, so that --help and a bad flag answer at once.
    from runtime.api.async_llm import AsyncLLM
    from runtime.api.engines import serve_if_not_first_rank
    from runtime.api.server.http import CallLimits, Server

    serve_if_not_first_rank(options)
    with _bind(arguments.host, arguments.port) as listener:
        llm = AsyncLLM(**asdict(options))
        name = arguments.served_model_name or options.model
        collect_garbage_rarely()
        limits = CallLimits(arguments.max_body_bytes, arguments.max_queued_seqs, arguments.max_call_logprobs)
        server = Server(llm, name, arguments.api_key, limits)
        return 128 + asyncio.run(server.run(listener, arguments.drain_seconds))


if __name__ == "__main__":
    run_command(partial(_run, _parser().parse_command()))
