"""Greedy text from GPT-2, with its KV cache in buffers.

python examples/gpt2.py --prompt "The meaning of life is" --tokens 50
python examples/gpt2.py --check    # Compares with transformers, so needs it and PyTorch.
python examples/gpt2.py --save gpt2.opweave    # For gpt2_saved.py.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes
import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import DeviceError

Data = npt.NDArray[Any]
Tensor = Any  # A traced value.

STORED_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
GELU_FORMS = {"gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}
TOLERANCE = 1e-3
CHECKED_LENGTHS = (1, 7, 300)
CHECKED_TEXT = (
    "The harbour town woke slowly that winter. Boats stayed on their moorings, the baker opened "
    "an hour late, and the only sound before dawn was the bell on the far side of the bay. "
)


class UsageError(Exception):
    """The model or the prompt cannot be used."""


def locate(model: str, name: str) -> Path:
    """A file of a model that is in a folder or on the Hugging Face hub."""
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise UsageError(f"the folder {model} has no {name}")
        return path
    try:
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, name)
        )
    except Exception as error:  # The hub passes on the exceptions of its HTTP library.
        raise UsageError(
            f"{model} is not a folder, and the hub did not give its {name}: {error}"
        ) from None


def map_weights(path: Path) -> dict[str, Data]:
    """The float tensors of a safetensors file. Those in f32 are views of a read-only mapping.

    The safetensors package would copy them, and opweave keeps its own packed form anyway.
    """
    file, weights = np.memmap(path, np.uint8, mode="r"), {}
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if dtype := STORED_DTYPES.get(entry.get("dtype")):
            first, end = entry["data_offsets"]
            stored = file[start + first : start + end].view(dtype).reshape(entry["shape"])
            weights[name.removeprefix("transformer.")] = stored.astype(np.float32, copy=False)
    return weights


class GPT2:
    """One conversation's worth of state, and two graphs that share their weights."""

    def __init__(
        self, config: dict[str, Any], weights: dict[str, Data], device: str = "cpu"
    ) -> None:
        activation = config.get("activation_function", "gelu_new")
        if config.get("model_type") != "gpt2" or activation not in GELU_FORMS:
            raise UsageError("config.json does not describe a GPT-2 with a GELU activation")
        self.config, self.weights, self.gelu = config, weights, GELU_FORMS[activation]
        self.context, self.heads = config["n_positions"], config["n_head"]
        self.width = config["n_embd"] // self.heads
        empty = np.zeros((self.heads, self.context, self.width), np.float32)
        self.cache = [
            (dsl.Buffer(empty, device), dsl.Buffer(empty, device)) for _ in range(config["n_layer"])
        ]
        self.prefill = dsl.graph(self._step, inputs=["i64[length]", None, None], device=device)
        # A length that is known to be 1 turns every matmul into a matrix-vector product.
        self.decode = dsl.graph(self._step, inputs=["i64[1]", None, None], device=device)

    @classmethod
    def load(cls, model: str, device: str = "cpu") -> "GPT2":
        try:
            config = json.loads(locate(model, "config.json").read_bytes())
            return cls(config, map_weights(locate(model, "model.safetensors")), device)
        except DeviceError as error:
            raise UsageError(error.message) from None
        except (ValueError, KeyError) as error:
            raise UsageError(f"the files of {model} are damaged: {error}") from None

    def _norm(self, x: Tensor, name: str) -> Tensor:
        gamma, beta = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return ops.layer_norm(x, gamma, beta, self.config["layer_norm_epsilon"])

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _attend(self, x: Tensor, layer: int, start: Tensor, cache: Sequence[Tensor]) -> Tensor:
        length = x.shape[0]
        mixed = self._linear(x, f"h.{layer}.attn.c_attn")
        split = ops.permute(ops.reshape(mixed, [length, 3, self.heads, self.width]), [1, 2, 0, 3])
        new = [slice(None), (slice(start, start + length), length)]
        filled = [slice(None), (slice(0, start + length), "filled")]
        for buffer, rows in zip(cache, (split[1], split[2]), strict=True):
            ops.buffer_store_slice(buffer, rows, new)
        keys, values = (ops.slice_tensor(ops.buffer_load(buffer), filled) for buffer in cache)
        scale = self.width**-0.5 if self.config.get("scale_attn_weights", True) else 1.0
        scale /= layer + 1 if self.config.get("scale_attn_by_inverse_layer_idx") else 1
        seen = ops.attention(split[0], keys, values, is_causal=True, scale=scale)
        joined = ops.reshape(ops.transpose(seen, 0, 1), x.shape)
        return self._linear(joined, f"h.{layer}.attn.c_proj")

    def _step(self, tokens: Tensor, start: Tensor, cache: Sequence[Sequence[Tensor]]) -> Tensor:
        """The logits of the token after `tokens`, which follow `start` tokens in the cache."""
        embedding, length = self.weights["wte.weight"], tokens.shape[0]
        positions = [(slice(start, start + length), length)]
        x = ops.gather(embedding, tokens, 0)
        x = x + ops.slice_tensor(self.weights["wpe.weight"], positions)
        for layer, buffers in enumerate(cache):
            x = x + self._attend(self._norm(x, f"h.{layer}.ln_1"), layer, start, buffers)
            hidden = self._linear(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x = x + self._linear(ops.gelu(hidden, self.gelu), f"h.{layer}.mlp.c_proj")
        head = self.weights.get("lm_head.weight", embedding)
        return self._norm(x[-1], "ln_f") @ ops.transpose(head, 0, 1)

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[tuple[int, Data]]:
        """`count` greedy tokens, each with the logits that it was picked from."""
        if len(prompt) == 0:
            raise UsageError("the prompt is empty, and GPT-2 needs at least one token")
        if len(prompt) + count - 1 > self.context:  # The last token is never fed back.
            raise UsageError(
                f"a prompt of {len(prompt)} tokens and {count} new ones do not fit in the "
                f"model's context of {self.context}"
            )
        return itertools.islice(self._continue(prompt), count)

    def _continue(self, prompt: Sequence[int]) -> Iterator[tuple[int, Data]]:
        logits = np.asarray(self.prefill(np.array(prompt, np.int64), 0, self.cache))
        for start in itertools.count(len(prompt)):
            token = int(logits.argmax())
            yield token, logits
            logits = np.asarray(self.decode(np.array([token], np.int64), start, self.cache))


def load_tokenizer(model: str) -> Tokenizer:
    path = locate(model, "tokenizer.json")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UsageError(f"{path} is damaged: {error}") from None


def whole_characters(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens`. A character may span several, so an unfinished one is held back."""
    pending = []
    for token in tokens:
        pending.append(token)
        if not (text := tokenizer.decode(pending)).endswith("\N{REPLACEMENT CHARACTER}"):
            pending.clear()
            yield text
    yield tokenizer.decode(pending).removesuffix("\N{REPLACEMENT CHARACTER}")


def stream(model: GPT2, tokenizer: Tokenizer, prompt: str, count: int, started: float) -> None:
    steps, times = model.generate(tokenizer.encode(prompt).ids, count), []

    def timed_tokens() -> Iterator[int]:
        for token, _ in steps:
            times.append(time.perf_counter())
            if token == model.config.get("eos_token_id"):
                return
            yield token

    print(prompt, end="", flush=True)
    for text in whole_characters(tokenizer, timed_tokens()):
        print(text, end="", flush=True)
    print(flush=True)
    report = f"{len(times)} tokens; first token after {times[0] - started:.2f} s"
    if len(times) > 2:  # The second token waits for the decoding graph to compile.
        report += f"; then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    print(report, file=sys.stderr)


def compare(model: GPT2, reference: Any, prompt: Sequence[int], count: int) -> tuple[Data, bool]:
    """The largest error in each step's logits, and whether `reference` picks the same tokens."""
    import torch

    tokens, logits = zip(*model.generate(prompt, count), strict=True)
    with torch.no_grad():  # If each pick matches given our earlier ones, so does its own text.
        wanted = reference(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -count:].numpy()
    return np.abs(np.stack(logits) - wanted).max(-1), list(tokens) == list(wanted.argmax(-1))


def check(model: GPT2, name: str, prompts: Iterable[Sequence[int]], count: int) -> bool:
    try:
        import torch
        from transformers import GPT2LMHeadModel
    except ImportError as error:
        raise UsageError(f"--check needs torch and transformers: {error}") from None
    reference, passed = GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32), True
    for prompt in prompts:
        errors, same = compare(model, reference, prompt, count)
        print(
            f"prompt of {len(prompt):3}: logits within {errors[0]:.1e} after the prompt and "
            f"{errors.max():.1e} at every step; {'the same' if same else 'OTHER'} {count} tokens"
        )
        # Later steps are only reported: there PyTorch with and without its cache differs by 3e-3.
        passed &= same and bool(errors[0] <= TOLERANCE)
    print(f"{'passed' if passed else 'FAILED'}; compiles for prompts: ", end="")
    print(model.prefill.cache_info().misses)
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    started = time.perf_counter()
    parser = argparse.ArgumentParser(description="Greedy text from GPT-2.")
    parser.add_argument("--prompt", help="the text to continue")
    parser.add_argument("--tokens", type=int, default=50, help="how many tokens to add, at most")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare with transformers, on --prompt or on prompts of 1, 7 and 300 tokens",
    )
    parser.add_argument(
        "--device", default="cpu", help="cpu, cuda, vulkan or opencl (default: %(default)s)"
    )
    parser.add_argument("--save", metavar="FILE", help="write FILE and FILE.tokenizer.json")
    args = parser.parse_args(argv)
    if args.prompt is None and not args.check and not args.save:
        parser.error("give --prompt, --check or --save")
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        model = GPT2.load(args.model, args.device)
        tokenizer = load_tokenizer(args.model)
        if args.save:  # The graph for any length also serves for a single token.
            model.prefill.compile(np.zeros(1, np.int64), 0, model.cache).save(args.save)
            Path(f"{args.save}.tokenizer.json").write_bytes(tokenizer.to_str().encode())
        if not args.check:
            if args.prompt is not None:
                stream(model, tokenizer, args.prompt, args.tokens, started)
            return 0
        if args.prompt is None:
            sample = tokenizer.encode(CHECKED_TEXT * 10).ids
            prompts = [sample[:length] for length in CHECKED_LENGTHS]
        else:
            prompts = [tokenizer.encode(args.prompt).ids]
        return 0 if check(model, args.model, prompts, args.tokens) else 1
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
