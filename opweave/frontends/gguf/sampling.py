"""Choosing the next token from its logits."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.frontends.gguf.file import ModelError


@dataclass(frozen=True)
class Sampling:
    """Draws from `softmax(logits / temperature)`. A temperature of 0 takes the likeliest token.

    It keeps the `top_k` likeliest tokens, or all if that is 0, and then the fewest of those that
    hold `top_p` of their probability. With a `seed`, the same prompt gives the same text.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("temperature", "top_k", "seed"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise ModelError(f"{name} must be finite and at least 0, not {value}")
        if not 0 < self.top_p <= 1:
            raise ModelError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def pick(self, logits: npt.NDArray[Any], rng: np.random.Generator) -> int:
        best = int(logits.argmax())  # It is a NaN if there is one.
        if not math.isfinite(logits[best]):
            raise ModelError(
                f"the model gave a logit of {logits[best]}: its weights may be damaged"
            )
        if self.temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.argpartition(logits, -self.top_k)[-self.top_k :]
        if self.top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
        sums = np.exp((logits[tokens] - logits[best]).astype(float) / self.temperature).cumsum()
        kept = sums[sums.searchsorted(self.top_p * sums[-1])]
        return int(tokens[sums.searchsorted(rng.random() * kept, "right")])


GREEDY = Sampling(temperature=0)
