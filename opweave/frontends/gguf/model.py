"""A model that is ready to run: its graphs, its KV cache, and the loop that generates text."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from opweave import dsl
from opweave.frontends.gguf.file import ModelError, ModelFile
from opweave.frontends.gguf.sampling import GREEDY, Sampling
from opweave.frontends.gguf.template import templates_in
from opweave.frontends.gguf.tokenizer import Tokenizer
from opweave.frontends.gguf.transformer import Adapter, Traced, Transformer

CHUNK = 512  # The tokens of a prompt that run together, which bounds the memory for temporaries.
FIRST_CAPACITY = 256


def _until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may yet become one is held back."""
    text = ""
    for piece in pieces:
        text += piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            break
        unsure = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        if sure := next(unsure, len(text)):
            yield text[:sure]
            text = text[sure:]
    if text:
        yield text


class Model:
    """A Llama or Qwen2 model from a GGUF file, for one thread at a time.

    `context` limits the tokens of a prompt and its reply together; the default is the file's.
    `activations` is `ops.qmatmul`'s, and `adapter` is `Transformer.hidden`'s. `cached` lists the
    tokens whose keys and values are kept. With `mmap` the weights stay in the file, which then must
    not change.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str = "cpu",
        context: int | None = None,
        activations: Literal["float", "int8"] = "int8",
        adapter: Adapter | None = None,
        mmap: bool = False,
    ) -> None:
        file, self.device = ModelFile(path), device
        self.transformer = network = Transformer(file, activations)
        self.tokenizer, s = Tokenizer(file), network.settings
        self.chat_templates = templates_in(file)
        self.chat_template = self.chat_templates.get("default", "")
        self.context = s.context if context is None else context
        if not 0 < self.context <= s.context:
            raise ModelError(f"the context must be from 1 to {s.context} tokens, not {context}")
        if self.context > s.window:
            raise file.error(
                f"opweave does not apply its attention.sliding_window of {s.window} tokens: "
                "ask for a context no longer than that"
            )
        self.cached: list[int] = []
        empty = np.zeros((2 * s.kv_heads, 0, s.head_width), np.float16)
        self._cache = [dsl.Buffer(empty, device) for _ in range(s.layers)]
        place = dsl.DeviceRef.GPU() if self._cache[0].device.is_gpu() else dsl.DeviceRef.CPU()
        shape = 2 * s.kv_heads, "capacity", s.head_width
        buffer = dsl.BufferType(dsl.DType.float16, shape, place)

        def hidden(tokens: Traced, start: Traced, *cache: Traced) -> Traced:
            return network.hidden(tokens, start, cache, adapter)

        # A length that is known to be 1 turns every matmul into a matrix-vector product.
        self._prefill, self._decode = (
            dsl.graph(hidden, inputs=[tokens, None, *[buffer] * len(self._cache)], device=device)
            for tokens in ("i64[length]", "i64[1]")
        )
        self._all_logits, self._last_logits = (
            dsl.graph(network.logits, inputs=[f"f32[{rows}, {s.width}]"], device=device)
            for rows in ("length", 1)
        )
        if not mmap:  # Last, so that a file that is refused is not copied first.
            file.detach()

    def _check(self, tokens: Sequence[int]) -> None:
        if len(tokens) > self.context:
            raise ModelError(
                f"the prompt has {len(tokens)} tokens, but the context holds {self.context}"
            )
        if not len(tokens):
            raise ModelError("the prompt is empty")

    def _reserve(self, length: int) -> None:
        """The cache doubles as it fills, so that a long context costs nothing until it is used."""
        heads, capacity, width = self._cache[0].shape
        if length > capacity:
            capacity = min(max(length, 2 * capacity, FIRST_CAPACITY), self.context)
            grown, kept = np.zeros((heads, capacity, width), np.float16), len(self.cached)
            for number in reversed(range(len(self._cache))):
                grown[:, :kept] = np.asarray(self._cache[number])[:, :kept]
                self._cache[number] = dsl.Buffer(grown, self.device)

    def _run(self, tokens: Sequence[int], kept: int) -> Iterator[dsl.Array]:
        """The hidden states of all but the first `kept` tokens, a chunk at a time."""
        for token in tokens[kept:]:
            self.tokenizer.check(token)
        del self.cached[kept:]
        self._reserve(len(tokens))
        for start in range(kept, len(tokens), CHUNK):
            chunk = tokens[start : start + CHUNK]
            graph = self._decode if len(chunk) == 1 else self._prefill
            hidden = graph(np.array(chunk, np.int64), start, *self._cache)
            self.cached += chunk
            yield hidden

    def logits(self, tokens: Sequence[int]) -> npt.NDArray[Any]:
        """The scores `[len(tokens), vocabulary]` of the token that follows each of `tokens`."""
        self._check(tokens)
        return np.concatenate([self._all_logits(hidden) for hidden in self._run(list(tokens), 0)])

    def next_logits(self, tokens: Sequence[int]) -> npt.NDArray[Any]:
        """The scores of the token after `tokens`. What the cache has of them is not run again."""
        self._check(tokens := list(tokens))
        kept = min(len(self.cached), len(tokens) - 1)
        if tokens[:kept] != self.cached[:kept]:
            kept = next(i for i in range(kept) if tokens[i] != self.cached[i])
        for hidden in self._run(tokens, kept):
            last = hidden if hidden.shape[0] == 1 else hidden[-1:]
        return np.asarray(self._last_logits(last)).reshape(-1)

    def generate_tokens(
        self, prompt: Sequence[int], max_tokens: int | None = None, sampling: Sampling = GREEDY
    ) -> Iterator[int]:
        """The tokens after `prompt`, until an ending, `max_tokens`, or the end of the context."""
        self._check(tokens := list(prompt))
        if max_tokens is not None and max_tokens < 0:
            raise ModelError(f"max_tokens must be at least 0, not {max_tokens}")
        room = self.context - len(tokens) + 1  # The last token is never fed back.

        def generate() -> Iterator[int]:
            rng = np.random.default_rng(sampling.seed)
            for _ in range(room if max_tokens is None else min(room, max_tokens)):
                logits = self.next_logits(tokens)
                if self.tokenizer.suppressed:
                    logits = logits.copy()
                    logits[self.tokenizer.suppressed] = -np.inf
                tokens.append(sampling.pick(logits, rng))
                if tokens[-1] in self.tokenizer.endings:
                    return
                yield tokens[-1]

        return generate()

    def generate(
        self,
        prompt: str,
        max_tokens: int | None = None,
        sampling: Sampling = GREEDY,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The text that continues `prompt`, piece by piece. It ends before any `stop` string."""
        if "" in (stops := [stop] if isinstance(stop, str) else list(stop)):
            raise ModelError("a stop string cannot be empty")
        tokenizer = self.tokenizer
        tokens = self.generate_tokens(tokenizer.encode_prompt(prompt), max_tokens, sampling)
        # A control token gives no text in which to find it.
        ends = {tokenizer.controls[stop] for stop in stops if stop in tokenizer.controls}
        wanted = itertools.takewhile(lambda token: token not in ends, tokens)
        return _until(tokenizer.stream(wanted), stops)
