"""The values that PTX gives in a simulator, launched through the stand-in driver."""

import re

import numpy as np
import pytest
from effort import LONG
from programs import PROGRAMS, Program, causal, every_order
from table import CASES, checks

from opweave import dsl
from opweave.dsl import ops

WEIGHT = np.random.default_rng(0).normal(size=(512, 136)).astype(np.float16)
QUICK = [
    "tail",
    "layer_norm",
    "columns",
    "sort",
    "selection",
    "scatter",
    "scatter_add_i8",
    "matmul",
]
QUICK_TENSOR_CORES = ["smallest", "wide", "unaligned", "convolution", "attention"]

# Each with a count of multiprocessors at which the compiler picks another tile.
TENSOR_CORES = {
    "smallest": (every_order("f16", 72, 136, 72), 132),
    "largest": (every_order("bf16", 136, 328, 264), 1),
    "square": (Program(lambda a, b: ops.relu(a @ b), "bf16[128, 520] bf16[520, 136]"), 1),
    "wide": (Program(ops.matmul, "bf16[72, 392] bf16[392, 128]"), 1),
    "weights": (Program(lambda x: x @ WEIGHT, "f16[16, 512]"), 132),
    "unaligned": (PROGRAMS["matmul_bf16_odd"], 132),
    "deep": (Program(ops.matmul, "f16[16, 2200] f16[2200, 16]"), 132),
    "convolution": (PROGRAMS["convolution"], 132),
    "attention": (Program(causal, "bf16[70, 128] bf16[150, 128] bf16[150, 128]"), 132),
    "attention_gradients": (PROGRAMS["attention_gradients_f16"], 132),
}


@pytest.fixture
def simulated(driver):
    driver.on_launch = driver.simulate
    return "cuda"


@pytest.mark.parametrize("name", PROGRAMS if LONG else QUICK)
def test_a_simulated_schedule(name, simulated):
    PROGRAMS[name].check(simulated)


def test_a_clamp_of_integers_that_is_one_instruction(driver, simulated):
    x = np.arange(-3, 9, dtype=np.int32)
    np.testing.assert_array_equal(dsl.graph(ops.relu6, device=simulated)(x), x.clip(0, 6))
    assert "min.relu.s32" in driver.launches[0].function.ptx


@pytest.mark.parametrize("name", ["matmul", "sort"])
def test_the_simulator_finds_a_missing_barrier(name, driver):
    def without_barriers(launch):
        launch.function.ptx = re.sub(r"bar\.sync.*", "", launch.function.ptx)
        driver.simulate(launch)

    driver.on_launch = without_barriers
    with pytest.raises(AssertionError, match="a race"):
        PROGRAMS[name].check("cuda")


def test_the_simulator_refuses_a_misaligned_load(driver):
    def askew(launch):
        launch.record += 4
        driver.simulate(launch)

    driver.on_launch = askew
    with pytest.raises(AssertionError, match="misaligned"):
        PROGRAMS["vectors"].check("cuda")


def test_64_bits_are_moved_whole(driver, simulated):
    x = np.arange(3)
    np.testing.assert_array_equal(dsl.graph(lambda x: x[::-1] * x, device=simulated)(x), [0, 1, 0])
    accesses = re.findall(r"(?:ld|st)\.global\S*", driver.launches[0].function.ptx)
    assert accesses and all(access.endswith("64") for access in accesses)


@pytest.mark.parametrize("major", [8, 9], ids=["mma", "wgmma"])
@pytest.mark.parametrize("name", TENSOR_CORES if LONG else QUICK_TENSOR_CORES)
def test_simulated_tensor_cores(name, major, driver, simulated):
    program, units = TENSOR_CORES[name]
    driver.attributes |= {"COMPUTE_CAPABILITY_MAJOR": major, "MULTIPROCESSOR_COUNT": units}
    program.check(simulated)
    assert any("mma" in launch.function.ptx for launch in driver.launches)


@pytest.mark.parametrize("case", CASES if LONG else CASES[::25], ids=lambda case: case.id)
def test_simulated_values(case, simulated):
    checks.check_values(case, simulated)
