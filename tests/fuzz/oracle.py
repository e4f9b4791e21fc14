"""Decides whether results are the reference's, as nearly as rounding lets anyone tell."""

import itertools

import numpy as np

from fuzz.reference import Reference
from fuzz.rounding import Noise, is_complex, is_float

ULPS = [32, 8, 1, 32, 0.5, 4]  # The noise of successive runs.
RUNS = [2, 6, 24, 120]  # More are made only while some element is unexplained.
MARGIN = 3  # How many times as far as the farthest run a result may be.


class MismatchError(AssertionError):
    pass


class Expectation:
    """What one call of a program gives: its results, and then its arguments as it leaves them."""

    before_run = staticmethod(lambda: None)

    def __init__(self, program, call):
        self.function, self.arguments = program.function, program.arguments(call)
        self.values = self.run(Reference())
        self.spreads = [np.zeros(x.shape) for x in self.values]
        self.runs = 0

    @np.errstate(all="ignore")
    def run(self, reference, arguments=None):
        self.before_run()
        args = [np.array(x) for x in arguments or self.arguments]
        return [np.asarray(x) for x in (*self.function(reference)(*args), *args)]

    def _widen(self):
        noisy = self.run(Reference(Noise(self.runs, ULPS[self.runs % len(ULPS)])))
        self.runs += 1
        for i, (x, y) in enumerate(zip(self.values, noisy, strict=True)):
            if x.shape != y.shape:
                self.spreads[i] = None  # Its size depends on a threshold.
            elif self.spreads[i] is not None:
                self.spreads[i] = np.maximum(self.spreads[i], _distance(x, y))

    def _problems(self, found):
        for i, (x, y, spread) in enumerate(zip(found, self.values, self.spreads, strict=False)):
            if spread is None:
                continue
            if (x.dtype, x.shape) != (y.dtype, y.shape):
                yield f"value {i} is {x.dtype}{x.shape}, not {y.dtype}{y.shape}"
            elif (wrong := _distance(x, y) > MARGIN * spread).any():
                where = f"{wrong.sum()} of {wrong.size} places, first {np.argwhere(wrong)[0]}"
                values = f"{x[wrong][:3]}, not {y[wrong][:3]} ± {MARGIN * spread[wrong][:3]}"
                yield f"value {i} differs in {where}: {values}"

    @np.errstate(all="ignore")
    def check(self, found, what):
        """`found` may stop short of the arguments."""
        found = [np.asarray(x) for x in found]
        for runs in RUNS:
            if not any(self._problems(found)):
                return
            while self.runs < runs:
                self._widen()
        for problem in itertools.islice(self._problems(found), 1):
            raise MismatchError(f"{what}: {problem}")


def _distance(x, y):
    """0 where they are the same. Integers, and NaN and a number, are infinitely far apart."""
    if is_complex(x):
        return np.maximum(_distance(x.real, y.real), _distance(x.imag, y.imag))
    if not is_float(x):
        return np.where(x == y, 0, np.inf)
    x, y = x.astype(np.float64), y.astype(np.float64)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
