"""The sizes and constants of a model, from its file's metadata."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.frontends.gguf.file import ModelFile

ARCHITECTURES = ("llama", "qwen2")


class Settings:
    def __init__(self, file: ModelFile) -> None:
        self._file, self.architecture = file, file.get("general.architecture", str)
        if self.architecture not in ARCHITECTURES:
            known = " and ".join(ARCHITECTURES)
            raise file.error(f"its architecture is {self.architecture!r}; opweave runs {known}")
        if file.get(f"{self.architecture}.expert_count", int, 0):
            raise file.error("its architecture is a mixture of experts, which opweave does not run")
        self.layers, self.context = self._count("block_count"), self._count("context_length")
        self.width, self.hidden = map(self._count, ("embedding_length", "feed_forward_length"))
        self.heads = self._count("attention.head_count")
        self.kv_heads = self._count("attention.head_count_kv", self.heads)
        self.head_width = self._count("attention.key_length", self.width // self.heads)
        self.epsilon = self._number("attention.layer_norm_rms_epsilon")
        if self.heads % self.kv_heads:
            raise file.error(f"{self.heads} query heads cannot share {self.kv_heads} key heads")
        for key in ("attention.value_length", "rope.dimension_count"):
            if (size := self._count(key, self.head_width)) != self.head_width or size % 2:
                raise file.error(f"its {key} is {size}, not the even width of a key")

    def _count(self, key: str, default: int | None = None) -> int:
        if (value := self._file.get(f"{self.architecture}.{key}", int, default)) <= 0:
            raise self._file.error(f"its {key} is {value}")
        return value

    def _number(self, key: str, default: float | None = None) -> float:
        if (
            not 0
            <= (value := self._file.get(f"{self.architecture}.{key}", float, default))
            < math.inf
        ):
            raise self._file.error(f"its {key} is {value}")
        return value

    def rotation(self) -> tuple[npt.NDArray[Any], float]:
        """For rotary embedding: each pair's angle per position, and a factor for the results."""
        base, pairs = self._number("rope.freq_base", 10000.0), self.head_width // 2
        if base <= 1:
            raise self._file.error(f"its rope.freq_base is {base}")
        frequencies = base ** (-np.arange(pairs) / pairs)
        scaling = self._file.get(f"{self.architecture}.rope.scaling.type", str, "linear")
        factor = self._number("rope.scaling.factor", self._number("rope.scale_linear", 0.0)) or 1.0
        gain = self._number("rope.scaling.attn_factor", 1.0)
        if scaling == "linear":
            frequencies /= factor
        elif scaling == "yarn":
            # Pairs that turn over 32 times in the original context stay, and slow ones are slowed.
            turns = self._count("rope.scaling.original_context_length", self.context) / math.tau
            fast, slow = (pairs * math.log(turns / count, base) for count in (32, 1))
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
            slowed = np.clip((np.arange(pairs) - first) / max(last - first, 0.001), 0, 1)
            frequencies *= 1 - slowed + slowed / factor
            gain *= 1 + 0.1 * math.log(max(factor, 1))
        elif scaling != "none":
            raise self._file.error(f"its RoPE scaling is {scaling!r}; opweave has linear and yarn")
        return frequencies, gain
