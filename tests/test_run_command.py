"""`opweave run`."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file
from test_saved import FIXTURES, version_1

from opweave import dsl
from opweave.cli.main import main
from opweave.dsl import ops

INPUTS = ["--input", "ids.npy", "sum.npy", "--input", "gain.npy"]
SAVED, IR = str(FIXTURES / "version1.opweave"), "un modèle.mlir"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"ids": [3, 0, 9], "sum": np.ones(70, ">f4"), "gain": 1.5}.items():
        np.save(name, array)
    Path(IR).write_text((FIXTURES / "version1.mlir").read_text(), "utf-8-sig", newline="\r\n")
    save_file(dict(np.load(FIXTURES / "version1-weights.npz")), "w.safetensors")


@pytest.mark.parametrize(
    ("program", "names"),
    [
        ([SAVED], ["odds.0", "best", "input1"]),
        ([IR, "--weights", "w.safetensors"], ["output1", "output0", "input1"]),
    ],
)
def test_results_and_buffers_go_to_an_npz(program, names):
    assert main(["run", *program, *INPUTS, "--output", "out.npz"]) == 0
    found = dict(np.load("out.npz"))
    assert set(found) == set(names)
    for name, expected in zip(names, version_1([3, 0, 9], 1.5, 1), strict=True):
        assert_allclose(found[name], expected, rtol=1e-5)
    assert_array_equal(np.load("sum.npy"), 1)


def test_bf16_and_printing(capsys):
    w = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3)
    np.save("x.npy", w.T.copy().T)
    save_file({"w": w}, "w.safetensors")
    graph = dsl.graph(
        lambda x: x + ops.constant_external("w", x.type), inputs=["bf16[2, 3]"], weights={"w": w}
    )
    Path(IR).write_text(graph.mlir())
    command = ["run", IR, "--weights", "w.safetensors", "-i", "x.npy"]
    assert main(command) == main([*command, "-o", "out.npz"]) == 0
    assert "output0 = array([[0, 2, 4]" in capsys.readouterr().out
    assert_array_equal(np.load("out.npz")["output0"], 2 * w.astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SAVED], "takes 3 inputs, but got 0\nThey are batch['ids']: i64[n], "),
        ([SAVED, "-i", "sum.npy", "sum.npy", "gain.npy"], "must be i64[n], but is f32[70]"),
        ([SAVED, "-i", "far.npy", "sum.npy", "gain.npy"], "out of range"),
        ([SAVED, "-i", "objects.npy", "sum.npy", "gain.npy"], "cannot read objects.npy"),
        ([SAVED, "-i", "short.npy", "sum.npy", "gain.npy"], "cannot read short.npy"),
        ([SAVED, "-i", "out.npz", "sum.npy", "gain.npy"], "cannot read out.npz"),
        ([SAVED, "-i", "absent.npy", "sum.npy", "gain.npy"], "absent.npy"),
        ([SAVED, "--weights", "w.safetensors"], "--weights is for .mlir files"),
        (["ids.npy"], "ids.npy is not a saved opweave executable"),
        ([IR], "the weight 'table' of un modèle.mlir was not supplied"),
        ([IR, "--weights", "ids.npy"], "cannot read the weights in ids.npy"),
        ([IR, "--device", "vulkan"], "are not for vulkan"),
        (["bad.mlir"], "bad.mlir:2:1: error"),
        (["binary.mlir"], "not UTF-8"),
    ],
)
def test_a_mistake_is_explained_and_the_old_output_stays(arguments, message, capsys):
    np.save("far.npy", [10])
    np.save("objects.npy", [{}])
    Path("short.npy").write_bytes(Path("ids.npy").read_bytes()[:-1])
    Path("bad.mlir").write_text("\n}")
    Path("binary.mlir").write_bytes(b"\xff")
    Path("out.npz").write_text("old")
    assert main(["run", *arguments, "-o", "out.npz"]) == 1
    headline, *rest = message.split("\n")
    error = capsys.readouterr().err
    assert all(part in error for part in (headline, *rest))
    assert Path("out.npz").read_text() == "old"
