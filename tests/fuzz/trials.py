"""Numbered trials: which comparison a number gets, its program, and shrinking that."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.database import InMemoryExampleDatabase

from fuzz import comparisons
from fuzz.derivatives import derivatives
from fuzz.generator import programs
from opweave.errors import ShapeError


@dataclass(frozen=True)
class Comparison:
    run: Callable
    share: int  # How many trials of each round are its own.
    needs: dict = field(default_factory=dict)  # Arguments for `programs`.
    device: str = ""  # What a machine must have for it, beside its CPU.


def _on(device):
    return functools.partial(comparisons.on_gpu, device)


def _scheduled(compare):
    return functools.partial(comparisons.scheduled, compare)


COMPARISONS = {
    "reparsed": Comparison(comparisons.reparsed, 4),
    "linalg": Comparison(comparisons.through_linalg, 10),
    "schedules": Comparison(_scheduled(comparisons.with_reference), 10),
    "unfused": Comparison(comparisons.unfused, 4),
    "vulkan-schedules": Comparison(_scheduled(_on("vulkan")), 3, device="vulkan"),
    "vulkan": Comparison(_on("vulkan"), 1, device="vulkan"),
    "without-f64": Comparison(comparisons.as_on_apples_gpus, 1, device="vulkan"),
    "opencl": Comparison(_scheduled(_on("opencl")), 1, device="opencl"),
    "ptx": Comparison(_scheduled(comparisons.simulated), 2),
    "arm": Comparison(_scheduled(comparisons.on_arm), 1, device="arm"),
    "derivatives": Comparison(derivatives, 4, {"tame": True}),
    "mixed-derivatives": Comparison(derivatives, 2),
    "vmap": Comparison(comparisons.mapped, 4, {"static": True, "without": ("ragged",)}),
    "avx2": Comparison(comparisons.narrow_vectors, 3),
    "cuda": Comparison(_on("cuda"), 3, device="cuda"),
}


def compare(name, program):
    """Returns whether the program had to be given static shapes."""
    try:
        COMPARISONS[name].run(program)
    except ShapeError as error:
        # Sizes that agree in every call may still not be provably equal, and are then refused.
        if "rebind" not in str(error) or not program.calls[0]:
            raise
        COMPARISONS[name].run(program.at_first_sizes())
        return True
    return False


@dataclass(frozen=True)
class Trial:
    seed: int
    number: int
    size: int
    names: tuple  # Of the comparisons to rotate among.

    @property
    def name(self):
        turns = [name for name in self.names for _ in range(COMPARISONS[name].share)]
        return turns[self.number % len(turns)]

    @np.errstate(all="ignore")
    def run(self, action, shrink=False):
        """Calls `action` with the program. To `shrink` is to raise the smallest one's error."""
        strategy = programs(self.size, **COMPARISONS[self.name].needs)

        @settings(
            database=InMemoryExampleDatabase(),
            deadline=None,
            phases=[Phase.reuse, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(strategy)
        def test(program):
            action(program)

        # Random bytes draw evenly, and a trial's program does not depend on those before it.
        source = random.Random(f"{self.seed} {self.number}")
        try:
            while test.hypothesis.fuzz_one_input(source.randbytes(2**13)) is None:
                pass
        except Exception:
            if shrink:
                test()
            raise
