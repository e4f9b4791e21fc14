"""Saved executables for a GPU, and a GPU under hard use."""

import dataclasses
import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl, runtime
from opweave.cli.main import main
from opweave.compiler import compiling
from opweave.dsl import DeviceRef, ops
from opweave.errors import DeviceError
from opweave.runtime.gpu.discovery import open_gpu

RNG = np.random.default_rng(0)
W, TABLE = (RNG.integers(-3, 4, shape).astype(np.float32) for shape in [(70, 90), (40, 70)])
IDS = np.array([3, 39, 0])

WITHOUT_MLIR = """
import sys
sys.modules["torch_mlir"] = None
import numpy as np
from opweave import runtime

step = runtime.load(sys.argv[1])
total = runtime.Buffer(np.ones(90, "f4"), step.device)
np.savez(sys.argv[2], **step(np.array([3, 39, 0]), 2.0, total), total=total)
"""


def step(ids, scale, total):
    y = ops.relu(ops.gather(TABLE, ids, 0) @ W) * scale
    y = ops.while_loop([y, 0], lambda y, i: i < 2, lambda y, i: [y + 1, i + 1])[0]
    ops.buffer_store(total, ops.buffer_load(total) + ops.sum(y, 0)[0])
    return {"y": y, "on_cpu": ops.cumsum(ops.transfer_to(y, DeviceRef.CPU()), 1)}


def check(results, total, ids=IDS):
    y = np.maximum(TABLE[ids] @ W, 0) * 2 + 2
    assert_array_equal(results["y"], y)
    assert_array_equal(results["on_cpu"], y.cumsum(1))
    assert_array_equal(total, 1 + y.sum(0))


def ones(device):
    return dsl.Buffer(np.ones(90, "f4"), device)


@pytest.fixture
def saved(device, tmp_path):
    graph = dsl.graph(step, inputs=["i64[n]", None, None], device=device)
    graph.compile(IDS, 2.0, ones(device)).save(tmp_path / "step.opweave")
    return tmp_path / "step.opweave"


def test_a_process_without_mlir_runs_it(saved, tmp_path):
    environment = os.environ | {"OPWEAVE_CACHE_DIR": str(tmp_path / "empty")}
    command = [sys.executable, "-c", WITHOUT_MLIR, saved, tmp_path / "out.npz"]
    subprocess.run(command, env=environment, check=True)
    results = np.load(tmp_path / "out.npz")
    check(results, results["total"])


@pytest.mark.parametrize("fits", [True, False])
def test_its_code_runs_if_the_device_fits_and_is_otherwise_made_again(
    saved, device, fits, monkeypatch
):
    gpu, links, link = open_gpu(device), [], compiling.link
    monkeypatch.setattr(compiling, "link", lambda *a, **k: links.append(a) or link(*a, **k))
    if not fits:
        monkeypatch.setattr(gpu, "target", dataclasses.replace(gpu.target, most_threads=64))
    runtime.load(saved).save(saved)
    loaded = runtime.load(saved)
    assert (loaded.device, bool(links)) == (gpu.name, not fits)
    for ids in (IDS, IDS[:0], np.arange(37)):
        check(loaded(ids, 2.0, total := ones(device)), total, ids)
    with pytest.raises(IndexError, match=r"  test_gpu_saved.py:\d+, in step"):
        loaded(IDS + 1, 2.0, total)
    assert os.fsencode(os.path.dirname(__file__)) not in saved.read_bytes()


def test_it_does_not_move_to_the_cpu(saved, tmp_path):
    with pytest.raises(DeviceError, match="cannot run on cpu"):
        runtime.load(saved, "cpu")
    with pytest.raises(DeviceError, match="no code for a CPU target"):
        runtime.load(saved).export(tmp_path / "step.o")


def test_the_command_runs_it_and_its_ir(saved, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"ids": IDS, "scale": 2.0, "total": np.ones(90, "f4"), "w": W}.items():
        np.save(name, array)
    assert main(["run", str(saved), "-i", "ids.npy", "scale.npy", "total.npy", "-o", "a.npz"]) == 0
    check(np.load("a.npz"), np.load("a.npz")["input2"])
    (tmp_path / "f.mlir").write_text(dsl.graph(ops.exp, device=device).mlir(W))
    assert main(["run", "f.mlir", "--device", device, "-i", "w.npy", "-o", "b.npz"]) == 0
    assert_allclose(np.load("b.npz")["output0"], np.exp(W), rtol=1e-6)


def test_ctrl_c_stops_an_endless_loop(device):
    spin = dsl.graph(
        lambda x: ops.while_loop([x], lambda x: x > 0, lambda x: [ops.sqrt(x)])[0], device=device
    )
    assert spin(0.0).item() == 0
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            spin(2.0)
    finally:
        signal.signal(signal.SIGINT, before)
    assert spin(-1.0).item() == -1


def interrupted_at(line, function, *args):
    """Whether the call ran that many lines of the code that talks to the device."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return (
            trace if frame.f_code.co_filename.endswith(("gpu/vulkan.py", "segments.py")) else None
        )

    sys.settrace(trace)
    try:
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_ctrl_c_at_any_line_leaves_the_device_usable(vulkan):
    double = dsl.graph(lambda x: x * 2, inputs=["f32[n]"], device=vulkan)
    short, long = np.ones(2, np.float32), np.arange(5, dtype=np.float32)
    double(short), double(long)
    for line in itertools.count():
        stopped = interrupted_at(line, double, short)
        assert_array_equal(np.asarray(double(long + line)), (long + line) * 2)
        if not stopped:
            break
    assert line > 20


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_the_device_and_keeps_the_cpu(device):
    graph = dsl.graph(lambda x: x + 1, device=device)
    result = graph(W)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            for use in (lambda: graph(W).to_numpy(), result.to_numpy):
                with pytest.raises(DeviceError, match="before this process was forked"):
                    use()
            os._exit(dsl.graph(lambda x: x - 1)(1).item())
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(graph(result), W + 2)
