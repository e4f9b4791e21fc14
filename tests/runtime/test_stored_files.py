"""Files that earlier releases stored. Every later one must open them, with the same meaning."""

import lzma
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from effort import LONG
from numpy.testing import assert_allclose, assert_array_equal
from table import CASES, checks

from opweave import dsl, runtime
from opweave.errors import ArgumentError, BoundsError, ShapeError

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES / "version1"
PROGRAMS = runpy.run_path(str(STORED / "programs.py"))
ramp, Pair, TABLE = (PROGRAMS[name] for name in ("ramp", "Pair", "TABLE"))


def unpacked(name):
    return lzma.decompress((STORED / f"{name}.xz").read_bytes())


_, *_parts = re.split(r"(?m)^// ----- (.*)\n", unpacked("ops.mlir").decode())
TRACED = dict(zip(_parts[::2], _parts[1::2], strict=True))


@pytest.fixture
def load(tmp_path):
    def run(name):
        (tmp_path / name).write_bytes(unpacked(f"{name}.opweave"))
        return runtime.load(tmp_path / name)

    return run


def test_nests_scalars_buffers_and_keywords(load):
    step, x, column, row = load("nests"), ramp(4, 3), ramp(5, 1), ramp(3)
    total = runtime.Buffer(np.ones(3, "f4"))
    first = {"x": x, (3, "k"): [column]}, Pair(row, 2 * row), None
    named = {"total": total, "gain": 0.5, "count": 3, "flag": False, "bias": row, "shift": 4 * row}
    y = (x + column[1:]) * 0.5 + 5
    for found in (step(*first, *named.values()), step(*first, **dict(reversed(named.items())))):
        assert_array_equal(found["y"][0], -y, strict=True)
        assert list(found["rest"]) == ["z", "a"] and found["rest"]["a"] is None
        assert_array_equal(found["rest"]["z"], -row)
        assert_array_equal(found["pair"].low, 3 * row)
        assert found["pair"].high.item() == 4
    assert_array_equal(total, 1 + 2 * y.sum(0))
    # Only tensors had labels, so an argument without any has no name.
    with pytest.raises(ArgumentError, match=r"nests\(batch, pair, <2>, total, .* 'nothing'"):
        step(*first[:2], nothing=None, **named)


@pytest.mark.parametrize("rows", [1, 9])
def test_packed_quantised_and_folded_weights(load, rows):
    x, image = ramp(rows, 24), ramp(1, 6, 6, 8)
    hidden, quantised, folded, convolved = load("weights")(x, image)
    assert_array_equal(hidden, expected := x @ PROGRAMS["PACKED"])
    matrix = PROGRAMS["QUANTS"].reshape(6, 64) * float(PROGRAMS["UNIT"])
    assert_array_equal(quantised, expected[:, :64] @ matrix.T)
    assert_array_equal(folded, x @ (TABLE.T @ TABLE))
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))
    sums = np.einsum("nhwcij,ijco->nhwo", windows, PROGRAMS["FILTER"])
    assert_allclose(convolved, (sums + 1) * PROGRAMS["SCALE"], atol=1e-5)


def test_control_flow_and_errors(load, tmp_path):
    control, at, limit = load("control"), np.array([9, 0, 4]), np.float32(0.2)
    for x in (ramp(3, 24), -ramp(3, 24)):
        sums, halved, chosen, slope, found = control(x, at, limit)
        running = np.cumsum([x[0], *TABLE[at]], 0)
        assert_array_equal(sums, running[:-1])
        last = running[-1]
        while np.abs(last).max() > limit:
            last = last / 2
        assert_array_equal(halved, last)
        assert_array_equal(chosen, x * 2 if x[0, 0] > 0 else -x)
        assert_allclose(slope, TABLE[at] / np.cosh(x) ** 2, rtol=1e-5)
        assert_array_equal(found, np.argwhere(at))
    line = PROGRAMS["control"].__code__.co_firstlineno
    with pytest.raises(BoundsError, match=f"\n  programs.py:{line + 1}, in control"):
        control(x, at + 1, limit)
    with pytest.raises(ShapeError, match="x and at must be as long"):
        control(x, at[:2], limit)
    control.save(tmp_path / "again")
    assert b"old-author" in unpacked("control.opweave")
    assert b"old-author" not in (tmp_path / "again").read_bytes()


def test_an_exported_pytorch_model(load):
    image = ramp(3, 2, 4, 5)
    expected = PROGRAMS["image_model"]()(torch.from_numpy(image))
    for ours, theirs in zip(load("pytorch")(image=image), expected, strict=True):
        assert_allclose(ours, theirs.detach(), atol=1e-5)


@pytest.mark.parametrize(("number", "name"), [*enumerate(TRACED)], ids=list(TRACED))
def test_traced_ir(number, name):
    """Each module was traced from the case of the op table that has its name."""
    (case,) = [case for case in CASES if case.id == name]
    stored = dsl.from_mlir(TRACED[name], case.weights)
    arguments = checks._arguments(case.inputs, case.samples()[0])
    today = checks._graph(case, case.build, case.inputs).mlir(*arguments)
    # If the text is the same, the op table compiles it and checks its values in any case.
    if LONG or number % 20 == 0 or today != TRACED[name]:
        checks.check_values(replace(case, build=stored))


def version_1(tokens, gain, total):
    """What the fixtures compute. They were written once, and every release must open them."""
    weights = dict(np.load(FIXTURES / "version1-weights.npz"))
    x = weights["table"][tokens].astype(np.float64)
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    hidden = np.maximum((x * weights["gamma"] + weights["beta"]) @ weights["w"], 0) * gain
    while np.abs(hidden).max() > 1:
        hidden = hidden / 2
    odds = np.exp(hidden)
    return odds / odds.sum(-1, keepdims=True), hidden.argmax(-1)[:, None], total + hidden.sum(0)


@pytest.mark.parametrize("suffix", ["opweave", "mlir"])
def test_version_1_still_opens(suffix):
    tokens, total, path = np.array([3, 0, 9]), dsl.Buffer(np.ones(70, "f4")), FIXTURES / "version1"
    if suffix == "mlir":
        weights = dict(np.load(FIXTURES / "version1-weights.npz"))
        graph = dsl.from_mlir(path.with_suffix(".mlir").read_text(), weights)
        best, odds = graph(tokens, total, 1.5)
    else:
        results = runtime.load(path.with_suffix(".opweave"))({"ids": tokens, "sum": total}, 1.5)
        best, (odds,) = results["best"], results["odds"]
    for found, expected in zip((odds, best, total), version_1(tokens, 1.5, 1), strict=True):
        assert_allclose(found, expected, rtol=1e-5)
