"""Other people's compilers and checkers take our kernels: AMD's, SPIRV-Cross and Oclgrind."""

import functools
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import offline
import pytest
from effort import LONG
from internals import launches
from machines import apple, radv
from needs import installed, missing
from programs import LARGE, PROGRAMS
from table import CASES, checks

from opweave import dsl
from opweave.runtime.gpu.target import TYPICAL

SAMPLE = ["layer_norm", "scatter_add_i8", "selection", "matmul_bf16_odd", "convolution"]
MODULES = {
    **{name: lambda x=x: launches(x.graph("cuda")) for name, x in PROGRAMS.items()},
    **{f"large_{name}": lambda x=x: launches(x.graph("cuda")) for name, x in LARGE.items()},
    **{f"op_{case.id}": functools.partial(checks.launches_of, case, "cuda") for case in CASES},
}
each_module = pytest.mark.parametrize("name", MODULES if LONG else SAMPLE)

# MoltenVK also offers no subnormals and no fixed subgroups.
FLUSHING = tuple(x for x in TYPICAL["vulkan"].features if "Denorm" not in x)
APPLE = apple.narrowed(replace(TYPICAL["vulkan"], features=FLUSHING, subgroup=1))


@pytest.fixture(scope="module", params=["vega10", "navi21", "navi31"][0 if LONG else 1 :])
def amd(request, tmp_path_factory):
    """The last has cooperative matrices, and Debian 12's driver does not know it."""
    device = radv.NullDevice(request.param, tmp_path_factory.mktemp("radv") / "log")
    if device.target is None:
        missing("radv" * (request.param != "navi31"), f"RADV has no null device {request.param}")
    yield device
    device.process.communicate()


@each_module
def test_amds_driver_compiles(name, amd):
    phases = offline.phases(MODULES[name](), amd.target)
    assert amd.compile(phases) == len(phases)
    if amd.target.matrix and name == "convolution":
        assert any(b"SPV_KHR_cooperative_matrix" in x.image for x in phases)


def in_metal(module, folder, target=APPLE):
    for image in offline.images(module, target):
        offline.validate(installed("spirv-val"), image)
        (file := folder / "shader.spv").write_bytes(image)
        command = [installed("spirv-cross"), file, "--msl", "--msl-version", "30000"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        yield done.stdout


@each_module
def test_a_shader_for_apples_gpus_becomes_metal(name, tmp_path):
    for source in in_metal(MODULES[name](), tmp_path):
        assert "kernel void" in source and "double" not in source


@pytest.mark.parametrize("becomes_metal", [True, False])
def test_spirv_cross_would_move_loads_down_to_the_stores(becomes_metal, tmp_path):
    module = launches(dsl.graph(lambda x: (x + 1, x - 1), inputs=["f32[1]"], device="cuda"))
    source = "".join(in_metal(module, tmp_path, replace(APPLE, becomes_metal=becomes_metal)))
    stored = re.findall(r"^\s*\*.* = (.*);", source, re.MULTILINE)
    assert stored and any("*" in value for value in stored) != becomes_metal, source


CHECKED = """
import sys
from programs import PROGRAMS
from opweave.lowering.gpu.targets.code import Code
from opweave.runtime.gpu.discovery import open_gpu

assert "Oclgrind" in open_gpu("opencl").model
for name in sys.argv[1:]:
    if name == "no barriers":
        Code.barrier = lambda self: None
    else:
        PROGRAMS[name].check("opencl")
"""


def complaints(*names):
    """It preloads an LLVM of its own, which ours must bear."""
    folder, tests = Path(__file__).parent, Path(__file__).parents[2]
    settings = {"PYTHONPATH": f"{tests}:{tests.parent}", "OPWEAVE_CACHE_DIR": "off"}
    done = subprocess.run(
        [installed("oclgrind"), "--data-races", sys.executable, "-c", CHECKED, *names],
        cwd=folder,
        env=os.environ | settings | {"PYOPENCL_NO_CACHE": "1"},
        capture_output=True,
        text=True,
    )
    return done.stderr[:4000] or done.returncode


@pytest.mark.parametrize("names", [[x] for x in PROGRAMS] if LONG else [SAMPLE[:3]], ids="-".join)
def test_oclgrind_finds_no_race_and_no_stray_access(names):
    assert not complaints(*names)


def test_oclgrind_finds_a_missing_barrier():
    assert "data race" in complaints("no barriers", "integer_folds")
