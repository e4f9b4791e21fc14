"""The sizes and constants of a model, from its file's metadata. Each key is read or refused."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.frontends.gguf.file import ModelFile

ARCHITECTURES = ("llama", "qwen2")

# What opweave does not compute, with the values that turn it off.
_OFF: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "hidden_activation": ("silu", "swiglu"),
    "nextn_predict_layers": (0,),
    "pooling_type": (0, -1, 2**32 - 1),
    "rope.scaling.alpha": (0,),
    "tensor_data_layout": ("Meta AI original pth", "reference"),
    "use_parallel_residual": (False,),
}
# Where nothing reads these, they are remarks, or belong to a part that the model does not have.
_HARMLESS = """
    vocab_size expert_* attention.layer_norm_epsilon attention.sliding_window_pattern *_swa
    rope.scaling.finetuned rope.scaling.original_context_length rope.scaling.yarn_*
""".split()


class _Keys:
    """The metadata under an architecture's name."""

    def __init__(self, file: ModelFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.file.get(self.prefix + key, int, default)) <= 0:
            raise self.file.error(f"its {key} is {value}")
        return value

    def count_in_each(self, layers: int, key: str, default: int | None = None) -> int:
        """A count that a file may list for each layer."""
        if not isinstance(self.file.get(self.prefix + key, object, default), list):
            return self.count(key, default)
        counts = sorted(set(self.file.items(self.prefix + key, int, layers)))
        if len(counts) > 1 or counts[0] <= 0:
            raise self.file.error(f"its {key} has the values {counts}, not one for all layers")
        return counts[0]

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 <= (value := self.file.get(self.prefix + key, float, default)) < math.inf:
            raise self.file.error(f"its {key} is {value}")
        return value

    def require(self, key: str, *allowed: Any) -> None:
        self.file.require(self.prefix + key, *allowed)


class Settings:
    """`window` is the most tokens that a query sees, which is `context` unless the file has one."""

    def __init__(self, file: ModelFile) -> None:
        self.architecture = file.get("general.architecture", str)
        if self.architecture not in ARCHITECTURES:
            known = " and ".join(ARCHITECTURES)
            raise file.error(f"its architecture is {self.architecture!r}; opweave runs {known}")
        keys = _Keys(file, self.architecture)
        if file.get(keys.prefix + "expert_count", int, 0):
            raise file.error("its architecture is a mixture of experts, which opweave does not run")
        self.layers, self.context = keys.count("block_count"), keys.count("context_length")
        self.width = keys.count("embedding_length")
        self.hidden = keys.count_in_each(self.layers, "feed_forward_length")
        self.heads = keys.count_in_each(self.layers, "attention.head_count")
        self.kv_heads = keys.count_in_each(self.layers, "attention.head_count_kv", self.heads)
        self.head_width = keys.count("attention.key_length", self.width // self.heads)
        self.epsilon = keys.number("attention.layer_norm_rms_epsilon")
        self.window = file.get(keys.prefix + "attention.sliding_window", int, 0) or self.context
        if self.heads % self.kv_heads:
            raise file.error(f"{self.heads} query heads cannot share {self.kv_heads} key heads")
        for key in ("attention.value_length", "rope.dimension_count"):
            if (size := keys.count(key, self.head_width)) != self.head_width or size % 2:
                raise file.error(f"its {key} is {size}, not the even width of a key")
        self._read_rotation(keys)
        keys.require("attention.scale", 0, self.head_width**-0.5)
        keys.require("embedding_length_out", 0, self.width)
        for key, values in _OFF.items():
            keys.require(key, *values)
        file.refuse_unread(keys.prefix, _HARMLESS)
        file.refuse_unread("prism.")  # Its weights are stored in a rotated basis.

    def _read_rotation(self, keys: _Keys) -> None:
        file = keys.file
        self._base = keys.number("rope.freq_base", 10000.0)
        if self._base <= 1:
            raise file.error(f"its rope.freq_base is {self._base}")
        scaling = file.get(keys.prefix + "rope.scaling.type", str, "linear")
        if scaling not in ("none", "linear", "yarn"):
            raise file.error(f"its RoPE scaling is {scaling!r}; opweave has linear and yarn")
        factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0))
        self._factor = factor if factor and scaling != "none" else 1.0
        self._gain = keys.number("rope.scaling.attn_factor", 1.0)
        self._ramp = self._read_yarn(keys) if scaling == "yarn" else (-1.0, 0.0)

    def _read_yarn(self, keys: _Keys) -> tuple[float, float]:
        """The last pair that turns at full speed, and the first that is slowed in full."""
        gain = 1 + 0.1 * math.log(max(self._factor, 1))
        self._gain *= gain
        # Those who write and read these three disagree on what other values mean.
        keys.require("rope.scaling.yarn_attn_factor", gain)
        keys.require("rope.scaling.yarn_ext_factor", 1, -1)
        keys.require("rope.scaling.yarn_log_multiplier", 0)
        original = keys.count("rope.scaling.original_context_length", self.context)

        def pair_turning(speed: str, usual: float) -> float:
            turns = keys.number(f"rope.scaling.yarn_beta_{speed}", usual) or usual
            return self.head_width / 2 * math.log(original / math.tau / turns, self._base)

        first, last = pair_turning("fast", 32.0), pair_turning("slow", 1.0)
        if keys.file.get(keys.prefix + "rope.scaling.yarn_truncate", bool, True):
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, self.head_width - 1)

    def rotation(self) -> tuple[npt.NDArray[Any], float]:
        """For rotary embedding: each pair's angle per position, and a factor for the results."""
        pairs, (first, last) = np.arange(self.head_width // 2), self._ramp
        slowed = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
        frequencies = self._base ** (-pairs / len(pairs))
        return frequencies * (1 - slowed + slowed / self._factor), self._gain
