"""Generate text with a model in a GGUF file."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from opweave.errors import ArgumentError, DeviceError

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def _variables(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError(f"{text!r:.60} is not a JSON object")


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a .gguf file")
    add("--prompt", metavar="TEXT", help="without it, each line of input is a turn of one chat")
    style = parser.add_mutually_exclusive_group().add_argument
    style("--system", metavar="TEXT", help="the system message of the chat")
    style("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-tokens", type=int, default=512, metavar="N", help="for each reply (default: 512)")
    add("--stop", action="append", default=[], metavar="TEXT", help="end a reply before this")
    add("--context", type=int, metavar="N", help="the most tokens in all (default: the file's)")
    add(
        "--device",
        default="cpu",
        help="cpu (default), cuda, vulkan or opencl, with an optional :id",
    )
    add("--activations", choices=["int8", "float"], default="int8", help="default: int8")
    add("--cache", choices=["f16", "int8"], default="f16", help="of keys and values (default: f16)")
    add(
        "--variables",
        type=_variables,
        default={},
        metavar="JSON",
        help="for the chat template, such as tools",
    )
    add("--mmap", action="store_true", help="keep the weights in the file, which must not change")
    add = parser.add_argument_group(
        "sampling", "With only a penalty, or none, it is greedy."
    ).add_argument
    add("--temperature", type=float, metavar="T", help="divides the logits (default: 1)")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the fewest tokens with probability P")
    add("--min-p", type=float, metavar="P", help="keep those P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="for the last 64 tokens (default: 1)")
    add("--seed", type=int, metavar="N", help="makes the text repeatable")


def _turns() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\n")


def run(options: argparse.Namespace) -> None:
    if options.raw and options.variables:
        raise ArgumentError("--variables are for the chat template, which --raw leaves out")
    try:
        from opweave.frontends import gguf
    except ModuleNotFoundError as error:
        sys.exit(f"opweave: generate needs the package {error.name}: install the gguf extra")
    given = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    is_greedy = given.keys() <= {"repetition_penalty"}
    sampling = gguf.Sampling(**given | ({"temperature": 0} if is_greedy else {}))
    try:
        model = gguf.Model(
            options.model,
            options.device,
            options.context,
            options.activations,
            mmap=options.mmap,
            cache=options.cache,
        )
    except DeviceError as error:
        raise gguf.ModelError(f"{error.message}. {error.hint}".strip()) from None
    chats = (
        options.system is not None
        or options.variables
        or (model.chat_templates and not options.raw)
    )
    respond = (
        gguf.Chat(model, options.system, **options.variables).reply if chats else model.generate
    )
    try:
        for prompt in _turns() if options.prompt is None else [options.prompt]:
            for piece in respond(prompt, options.max_tokens, sampling, options.stop):
                print(piece, end="", flush=True)
            print(flush=True)
            if len(model.cached) == model.context:
                print(f"opweave: the context of {model.context} tokens is full", file=sys.stderr)
    except KeyboardInterrupt:
        sys.exit(130)
