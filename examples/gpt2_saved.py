"""Greedy text from a saved model. It needs neither MLIR, PyTorch nor the model's source.

python examples/gpt2.py --save gpt2.opweave
python examples/gpt2_saved.py gpt2.opweave --prompt "The meaning of life is" --tokens 50
"""

# ruff: noqa: E402
import time

STARTED = time.perf_counter()  # Before the other imports, so that the first token's time has them.

import argparse
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders

from opweave import runtime
from opweave.errors import OpweaveError


def generate(step: runtime.Executable, prompt: Sequence[int], count: int) -> Iterator[int]:
    _, _, layers = step.inputs
    cache = [
        tuple(runtime.Buffer.sharing(np.zeros(x.shape, "f4")).to(step.device) for x in keys_values)
        for keys_values in layers
    ]
    context = layers[0][0].shape[1]
    if not 0 < len(prompt) <= context - count + 1:
        raise ValueError(f"the prompt must have a token, and {count} more must fit in {context}")
    tokens, start = list(prompt), 0
    for _ in range(count):
        logits = np.asarray(step(np.array(tokens, np.int64), start, cache))
        tokens, start = [int(logits.argmax())], start + len(tokens)
        yield tokens[0]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Greedy text from a saved model.")
    parser.add_argument("file", type=Path, help="from gpt2.py --save or ship_generator.py")
    parser.add_argument("--prompt", required=True, help="the text to continue")
    parser.add_argument("--tokens", type=int, default=50, help="how many tokens to add, at most")
    parser.add_argument(
        "--mmap", action="store_true", help="keep the weights in the file, which must not change"
    )
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    times, pending = [], args.prompt
    try:
        before = time.perf_counter()
        step = runtime.load(args.file, mmap=args.mmap)
        loading = time.perf_counter() - before
        tokenizer = Tokenizer.from_buffer(Path(f"{args.file}.tokenizer.json").read_bytes())
        special = {at for at, x in tokenizer.get_added_tokens_decoder().items() if x.special}
        characters = decoders.DecodeStream()
        for token in generate(step, tokenizer.encode(args.prompt).ids, args.tokens):
            times.append(time.perf_counter())
            if token in special:
                break
            print(pending + (characters.step(tokenizer, token) or ""), end="", flush=True)
            pending = ""
    except (OpweaveError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(pending, flush=True)
    report = f"{len(times)} tokens; first token after {times[0] - STARTED:.2f} s"
    if len(times) > 1:
        report += f"; then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**20 if sys.platform == "darwin" else 2**10  # It is in bytes or in KiB.
    report += f"; loading took {loading:.2f} s; peak memory {peak:.0f} MiB"
    print(f"{report}; MLIR imported: {bool(sys.modules.get('torch_mlir'))}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
