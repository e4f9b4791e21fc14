"""`opweave run`."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from runtime.test_stored_files import FIXTURES, version_1
from safetensors.numpy import save_file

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
        ([SAVED, "-i", "odd.npz"], "none of tokens, total, factor in odd.npz names an input"),
        ([SAVED, "-i", "odd.npz:ids"], "odd.npz has no array 'ids'\nIt has tokens, total, factor"),
        ([SAVED, "-i", "gain.npz", "gain.npz"], "gain of gain.npz is for an input that is given"),
        ([SAVED, "-i", "cut.npz"], "cannot read cut.npz"),
        ([SAVED, "-i", os.devnull], "has no array"),
        ([SAVED, "--weights", "w.safetensors"], "--weights is for .mlir files"),
        (["ids.npy"], "ids.npy is not a saved opweave executable"),
        ([IR], "the weight 'table' of un modèle.mlir was not supplied"),
        ([IR, "--weights", "ids.npy"], "cannot read the weights in ids.npy"),
        (["bad.mlir"], "bad.mlir:2:1: error"),
        (["binary.mlir"], "not UTF-8"),
    ],
)
def test_a_mistake_is_explained_and_the_old_output_stays(arguments, message, capsys):
    np.save("far.npy", [10])
    np.savez("odd.npz", tokens=[1], total=np.ones(70, "f4"), factor=1.5)
    np.savez("gain.npz", gain=1.5)
    Path("cut.npz").write_bytes(Path("odd.npz").read_bytes()[:-30])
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


def run(*words):
    assert main(["run", *words, "-o", "out.npz"]) == 0
    return {name: array.tolist() for name, array in np.load("out.npz").items()}


@pytest.mark.parametrize(
    "words",
    [
        ["named.npz"],
        ["numbered.npz"],
        ["both.npy"],
        ["right.npz", "left.npy"],
        ["left.npy", "other.npz"],
        ["named.npz:left", "numbered.npz:arr_1"],
        ["places.npz"],
    ],
    ids="+".join,
)
def test_arrays_go_by_name_or_else_in_order(words):
    left, right = np.float32([5, 7]), np.float32([1, 2])
    dsl.graph(lambda left, right: left - right).compile(left, right).save("minus")
    np.savez_compressed("named.npz", right=right, spare=right, left=left)
    np.savez("numbered.npz", arr_1=right, arr_0=left)
    np.savez("places.npz", input1=right, input0=left)
    np.savez("right.npz", right=right)
    np.savez("other.npz", anything=right)
    np.save("left.npy", left)
    with open("both.npy", "wb") as file:
        np.save(file, left), np.save(file, right)
    assert run("minus", "-i", *words) == {"output0": [4, 5]}


def test_results_are_the_next_inputs_in_place():
    def step(state, count):
        return {"a": state["a"] + state["b"], "b": state["a"]}, count + 1

    one = np.ones(1, ml_dtypes.bfloat16)
    dsl.graph(step).compile({"a": one, "b": one}, 0).save("step")
    np.savez("start.npz", count=0, **{"b": one, "state.a": one})
    run("step", "-i", "start.npz")
    for _ in range(3):
        found = run("step", "-i", "out.npz")
    assert found == {"output0.a": [8], "output0.b": [5], "output1": 4}
    np.savez("inexact.npz", a=np.float32([1.001]), b=one, count=0)
    assert main(["run", "step", "-i", "inexact.npz"]) == 1


def test_a_buffer_goes_on_from_an_earlier_run():
    def add(x, total):
        ops.buffer_store(total, ops.buffer_load(total) + x)
        return x * 2

    np.save("x.npy", x := np.float32([1, 2]))
    dsl.graph(add).compile(x, dsl.Buffer(x)).save("add")
    run("add", "-i", "x.npy", "x.npy")
    assert run("add", "-i", "x.npy", "out.npz") == {"output0": [2, 4], "input1": [3, 6]}
    assert run("add", "-i", "out.npz") == {"output0": [4, 8], "input1": [5, 10]}


@pytest.mark.parametrize("output", [IR, "w.safetensors", "./ids.npy", "link.npz"])
def test_an_output_that_would_lose_an_input_is_refused(output, capsys):
    np.savez("rest.npz", np.ones(70, "f4"), 1.5)
    os.symlink("rest.npz", "link.npz")
    before, inputs = Path(output).read_bytes(), ["-i", "ids.npy", "rest.npz"]
    assert main(["run", IR, "--weights", "w.safetensors", *inputs, "-o", output]) == 1
    assert "would" in capsys.readouterr().err and Path(output).read_bytes() == before


@pytest.mark.parametrize("program", [[SAVED], [IR, "--weights", "w.safetensors"]])
def test_every_file_may_be_a_pipe(program):
    def piped(word):
        if not os.path.exists(word):
            return word
        os.mkfifo(name := f"pipe{len(os.listdir())}")
        data = Path(word).read_bytes()
        threading.Thread(target=Path(name).write_bytes, args=[data], daemon=True).start()
        return name

    np.savez("rest.npz", np.ones(70, "f4"), 1.5)
    words = [*program, "-i", "ids.npy", "rest.npz"]
    assert run(*map(piped, words)) == run(*words)


def test_a_pipeline():
    np.save("x.npy", x := np.float32([1, 2]))
    dsl.graph(lambda x: x * 3).compile(x).save("triple")
    code = "import sys; from opweave.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "run", "triple", "-i", "/dev/stdin", "-o", "/dev/stdout"]
    first = subprocess.check_output(command, input=Path("x.npy").read_bytes())
    with tempfile.TemporaryFile() as file:
        subprocess.run(command, input=first, stdout=file, check=True)
        file.seek(0)
        assert np.load(file)["output0"].tolist() == [9, 18]


def test_a_run_time_error_names_the_line_of_the_model(capsys):
    dsl.graph(lambda x, at: x[at]).compile(np.ones(70, "f4"), np.array([0])).save("pick")
    np.save("far.npy", [70])
    assert main(["run", "pick", "-i", "sum.npy", "far.npy"]) == 1
    assert "\n  test_run_command.py:" in capsys.readouterr().err
