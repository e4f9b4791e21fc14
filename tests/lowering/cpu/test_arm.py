"""Code for aarch64, saved or exported here and run under emulation."""

import functools
import subprocess

import numpy as np
import pytest
from effort import LONG
from machines import emulated
from needs import installed, missing
from numpy.testing import assert_allclose, assert_array_equal
from table import CASES, checks, one_for_each_op

from opweave import dsl
from opweave.dialect.ops.quantized.formats import FORMATS
from opweave.dsl import DType, ops
from opweave.runtime.cpu import targets

RNG = np.random.default_rng(0)
TARGETS = [*emulated.CPUS][: 3 if LONG else 2]  # Each takes seconds to start.


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    if not emulated.is_installed():
        missing("arm", "install qemu-user and run tools/arm_python.sh")
    started = []

    @functools.cache
    def start(target):
        started.append(emulated.Arm(target, tmp_path_factory.mktemp(target)))
        return started[-1]

    yield start
    for each in started:
        each.process.communicate()


@pytest.mark.parametrize("target", TARGETS)
def test_the_cpus_dot_products_are_found(arm, target):
    found = targets.extensions(arm(target).machine) & {"neon", "dotprod", "i8mm"}
    assert found == targets.extensions(targets.named(target))


@pytest.mark.parametrize(
    "case", CASES if LONG else one_for_each_op(CASES)[::24], ids=lambda case: case.id
)
def test_values_on_arm(case, arm):
    checks.check_values_by(arm("aarch64-dotprod").run, case)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tiles_on_three_threads(arm, dtype):
    x, y, w = (RNG.normal(size=n).astype(dtype) for n in [(131, 277), (277, 90), (90, 300)])
    graph = dsl.graph(lambda x, y: ops.softmax(ops.relu(x @ y) @ w / 99))
    assert_allclose(arm("aarch64").run(graph, x, y)[0], graph(x, y), 1e-4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("types", ["bb", "Bb", "bB"])
def test_products_of_bytes_are_exact(arm, target, types):
    x, y = (RNG.integers(0, 256, n, "B").view(t) for n, t in zip([(37, 131), (131, 50)], types))  # noqa: B905
    graph = dsl.graph(lambda x, y: ops.cast(x, DType.int32) @ ops.cast(y, DType.int32))
    assert_array_equal(arm(target).run(graph, x, y)[0], x.astype("i4") @ y)


@pytest.mark.parametrize("target", TARGETS if LONG else TARGETS[1:])
@pytest.mark.parametrize("encoding", FORMATS if LONG else ["Q8_0", "Q4_K", "IQ4_NL"])
def test_quantized_products(arm, target, encoding):
    import gguf

    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]]
    blocks = RNG.integers(0, 256, (40, 256 // elements * size), np.uint8)
    blocks[:, 1::2] &= 0xBF  # Any f16 scale is finite.
    if encoding == "MXFP4":
        blocks[:, ::size] = 125  # Its scale is a power of two.
    kind, x = dsl.QuantizationEncoding[encoding], RNG.normal(size=(5, 256)).astype("f4")
    graph = dsl.graph(lambda x: ops.qmatmul(kind, None, x, blocks, activations="int8"))
    wanted = np.asarray(graph(x))
    assert np.isfinite(wanted).all()
    assert_allclose(arm(target).run(graph, x)[0], wanted, 0, 1e-5 * np.abs(wanted).max())


def test_code_for_a_later_cpu_is_refused(arm):
    (oldest := arm("aarch64")).target = "aarch64-dotprod"
    with pytest.raises(AssertionError, match="may use dotprod, which this CPU lacks"):
        oldest.run(dsl.graph(ops.exp), np.ones(3, "f4"))
    oldest.target = "aarch64"


PROGRAM = r"""
#include <stdio.h>
#include <unistd.h>
#include "sums.h"

int main(void) {
    static float x[300 * 200];
    sums_inputs in = {x};
    sums_outputs out;
    printf("%d", sums_start_threads(3));
    for (int turn = 0; turn < 3; turn++) {
        for (int i = 0; i < 300 * 200; i++) x[i] = i % 5 + turn;
        double sum = sums_run(&in, &out);
        for (int i = 0; i < 300 * 100; i++) sum += (double)out.out_0.data[i] * (i % 7);
        printf(" %.0f", sum);
        sums_free(&out);
        usleep(50000); /* The workers go to sleep. */
    }
}
"""


def test_an_exported_object_runs_with_its_threads(arm, tmp_path):
    w, x = RNG.integers(-3, 4, (200, 100)), np.arange(300 * 200).reshape(300, 200) % 5
    graph = dsl.graph(lambda x: x @ w.astype("f4"), inputs=["f32[300, 200]"])
    graph.compile().export(tmp_path / "sums.o", "aarch64")
    (tmp_path / "main.c").write_text(PROGRAM)
    compiler = installed("aarch64-linux-gnu-gcc", "arm")
    subprocess.run([compiler, "main.c", "sums.o", "-lm", "-pthread"], cwd=tmp_path, check=True)
    found = subprocess.check_output([*emulated.command("aarch64"), tmp_path / "a.out"]).split()
    wanted = [((x + i) @ w).ravel() @ (np.arange(300 * 100) % 7) for i in range(3)]
    assert [*map(int, found)] == [3, *wanted]
