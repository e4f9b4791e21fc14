"""Each GPU schedule against the CPU, and what its code must and must not contain."""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import offline
import pytest
from effort import LONG
from internals import compiled_for, launches
from programs import LARGE, PROGRAMS, Program

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import DeviceError
from opweave.frontends.pytorch.tensors import DTYPES
from opweave.lowering.gpu.schedules.accesses import typical
from opweave.runtime.gpu.discovery import open_gpu
from opweave.runtime.gpu.target import TYPICAL

VULKAN = TYPICAL["vulkan"]
# The least that Vulkan allows, with the features that these programs need.
SMALLEST = replace(VULKAN, subgroup=1, most_threads=128, shared_bytes=2**14, fuses_fma=False)
SLOW_TO_COMPILE = ["matmul_f16", "attention_gradients_f16", "factorizations"]


def images(program, target):
    return offline.images(launches(program.graph("cuda")), target)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_schedule_gives_the_cpus_results(name, device):
    if name in SLOW_TO_COMPILE and open_gpu(device).target.is_software and not LONG:
        pytest.skip("a software driver takes long: set OPWEAVE_LONG_TESTS=1")
    PROGRAMS[name].check(device)


@pytest.mark.parametrize("name", LARGE)
def test_a_large_schedule_gives_the_cpus_results(name, device):
    if open_gpu(device).target.is_software:
        pytest.skip("it takes too long on a software driver")
    LARGE[name].check(device)


@pytest.mark.parametrize("name", PROGRAMS)
def test_spirv_is_valid_on_the_least_of_devices(name, spirv_val):
    found = images(PROGRAMS[name], SMALLEST)
    assert found
    for image in found:
        offline.validate(spirv_val, image)


def test_f16_products_use_cooperative_matrices(spirv_val):
    found = images(PROGRAMS["matmul_f16"], "vulkan-matrix")
    assert sum(b"SPV_KHR_cooperative_matrix" in image for image in found) == 4


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_80", b"mma.sync"), ("sm_90", b"wgmma.mma_async")]
)
@pytest.mark.parametrize("name", ["matmul_bf16", "matmul_f16", "matmul_narrow", "attention"])
def test_halves_use_tensor_cores_without_spills(name, target, instruction, ptxas):
    entries = [x for x in images(LARGE[name], target) if b"cp.async" in x]
    assert entries and all(instruction in x for x in entries)
    report = offline.assemble(ptxas, entries)
    assert report.count(" 0 bytes spill stores, 0 bytes spill loads") == len(entries), report
    assert "serialized" not in report, report


@pytest.mark.parametrize("target", ["sm_80", "sm_90"] if LONG else ["sm_90"])
def test_the_benchmarks_kernels_have_no_spills(target, ptxas, driver):
    benchmark = SimpleNamespace(**runpy.run_path(Path(__file__).parents[3] / "benchmarks/gpu.py"))
    modules = []
    for x in [*benchmark.WORKLOADS.values()][:: 1 if LONG else 5]:
        types = [dsl.TensorType(DTYPES[x.dtype], shape) for shape in x.shapes]
        modules.append(launches(dsl.graph(x.ours, inputs=types, device="cuda")))
    if LONG:
        model = benchmark.gpt2.GPT2(*benchmark.random_gpt2(), "cuda")
        modules.append(launches(model.decode, np.zeros(1, np.int64), 0, model.cache))
    entries = [image for module in modules for image in offline.images(module, target)]
    report = offline.assemble(ptxas, entries)
    assert report.count(" 0 bytes spill stores, 0 bytes spill loads") == len({*entries}), report


def test_older_gpus_multiply_halves_without_tensor_cores(ptxas):
    entries = images(PROGRAMS["matmul_bf16_odd"], "sm_75")
    assert b"fma.rn.f32" in entries[0] and b"mma.sync" not in entries[0]
    offline.assemble(ptxas, entries)


def test_a_missing_feature_is_named():
    with pytest.raises(DeviceError, match="shaderInt8"):
        images(PROGRAMS["bytes"], replace(VULKAN, features=()))


@pytest.mark.parametrize(
    "program",
    [
        Program(ops.cumsum, "f32[4000000]"),
        Program(lambda x: ops.cumsum(x, 0), "f32[200000, 16]"),
        Program(lambda x: ops.top_k(x, 10), "f32[1, 1000000]"),
        Program(lambda x, y, i: ops.scatter_add(x, y, i, 0), "f32[9] f32[99999] i64[99999]"),
        Program(ops.cholesky, "f32[500, 64, 64]"),
    ],
    ids=["scan", "scan of columns", "selection", "scatter", "factorizations"],
)
def test_one_long_row_or_many_small_matrices_fill_the_device(program):
    target = TYPICAL["sm_90"]
    kernels = compiled_for(target, launches(program.graph("cuda"))).gpu_kernels
    phases = [phase for kernel in kernels for phase in kernel.phases]
    assert max(typical(x.groups) * x.threads for x in phases) >= 256 * target.units
    assert all(x.threads > 1 or x.groups == 1 for x in phases)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(10**7,), (10**7 // 2, 2), (2, 10**7 // 2)])
def test_long_sums_stay_accurate(shape, symbolic, device):
    x, axis = np.full(shape, 0.1, np.float32), int(np.argmax(shape))
    inputs = [f"f32[{', '.join('nm'[: x.ndim])}]"] if symbolic else None
    total = dsl.graph(lambda x: ops.sum(x, axis), inputs=inputs, device=device)(x)
    np.testing.assert_allclose(total, x.sum(axis, np.float64, keepdims=True), 1e-6)


@pytest.mark.parametrize("dtype", [dsl.DType.float16, dsl.DType.bfloat16])
def test_halves_convert_exactly(dtype, device):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype.to_numpy())
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65520]])
        near = near.astype(np.float32)
        wanted = near.astype(halves.dtype).astype(np.float32)
    both = dsl.graph(
        lambda x, y: (ops.cast(x, dsl.DType.float32), ops.cast(y, dtype)), device=device
    )
    widened, rounded = both(halves, near)
    np.testing.assert_array_equal(widened, wide)
    np.testing.assert_array_equal(np.asarray(rounded).astype(np.float32), wanted)


def test_long_products_and_attention_stay_accurate(device):
    q, v = np.zeros((16, 4), np.float32), np.full((30_000, 8), 0.1, np.float32)
    mixed, product = dsl.graph(
        lambda q, v: (ops.attention(q, v[:, :4], v), v.T @ v),
        inputs=[None, "f32[n, 8]"],
        device=device,
    )(q, v)
    np.testing.assert_allclose(mixed, 0.1, 1e-5)
    np.testing.assert_allclose(product, 300, 1e-5)
