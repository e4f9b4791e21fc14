"""Object files and headers, built into C programs."""

import shutil
import subprocess

import export_mlp
import ml_dtypes
import numpy as np
import pytest

from opweave import dsl
from opweave.cli.main import main
from opweave.dsl import ops
from opweave.runtime.cpu import targets

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

PROGRAM = r"""
#include <stdio.h>
#include "step.h"
#include "my-sums.h"

int main(void) {
    static float x[300 * 200];
    float total[2] = {10, 20}, rows[6] = {1, 2, 3, 4, 5, 6};
    int64_t picks[2] = {2, 0};
    double scale = 0.5;
    step_inputs in = {rows, picks, total, &scale, 3, 2};
    step_outputs out;
    for (int turn = 0; turn < 8; turn++) {
        if (turn == 1) picks[1] = 3;
        if (turn == 2) in.dim_n = -1;
        if (turn == 3) in.dim_n = 3, in.in_batch_a_b_1 = NULL;
        if (turn == 4) in.dim_int = 0;
        if (turn == 5) in.in_total = rows + 5;
        if (turn == 6) in.in_total = rows + 1, in.in_batch_a_b = rows + 2, in.dim_n = 2;
        if (turn == 7) in.in_total = rows;
        int status = step_run(&in, &out);
        printf("%s", step_error(status));
        for (int i = 0; !status && i < out.out_picked.shape[0] * out.out_picked.shape[1]; i++)
            printf(" %g", out.out_picked.data[i]);
        if (!status) printf(" | %d %x", *out.out_any_0.data, *out.out_any_1.data);
        printf(" | %g %g\n", total[0], total[1]);
        step_free(&out);
    }
    printf("%s, %s\n", step_error(-1), step_error(999));

    for (int i = 0; i < 300 * 200; i++) x[i] = i % 5;
    my_sums_inputs wide = {x};
    my_sums_outputs sums;
    printf("%d threads", my_sums_start_threads(3));
    for (int turn = 0; turn < 2; turn++) {
        double sum = my_sums_run(&wide, &sums);
        for (int i = 0; i < 300 * 100; i++) sum += (double)sums.out_0.data[i] * (i % 7);
        printf(" %.0f", sum);
        my_sums_free(&sums);
    }
}
"""


def step(batch, total, scale):
    picked = ops.gather(batch["a b"], batch["a*/b"], 0) * scale
    ops.buffer_store(total, ops.buffer_load(total) + ops.sum(picked, 0)[0])
    first = batch["a b"][0, 0]
    return {"picked": picked, "any": (first > 0, ops.cast(first, ml_dtypes.bfloat16))}


@needs_cc
def test_the_example_equals_python(tmp_path, capsys):
    assert export_mlp.main([str(tmp_path / "a folder")]) == 0
    assert "370 of 370" in capsys.readouterr().out


@needs_cc
@pytest.mark.parametrize("target", ["host", "x86-64"])
def test_one_program_links_two_graphs(tmp_path, target):
    if targets.misfit(targets.named(target)):
        pytest.skip("this CPU cannot run the code")
    w = np.random.default_rng(0).integers(-3, 4, (200, 100)).astype("f4")
    x = (np.arange(300 * 200, dtype="f4") % 5).reshape(300, 200)
    types = [{"a b": "f32[n, 2]", "a*/b": "i64[int]"}, dsl.BufferType("f32", [2]), "f64[]"]
    graph = dsl.graph(
        lambda batch, total, scale: step(batch, total, ops.cast(scale, "f32")), inputs=types
    )
    graph.compile().export(tmp_path / "step.o", target)
    dsl.graph(lambda x: x @ w).compile(x).save(tmp_path / "saved")
    command = ["export", tmp_path / "saved", "-o", tmp_path / "my-sums.o", "--target", target]
    assert main([*map(str, command)]) == 0
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-lm", "-pthread"]
    subprocess.run(["cc", "main.c", "step.o", "my-sums.o", *flags], cwd=tmp_path, check=True)
    lines = subprocess.check_output([tmp_path / "a.out"], text=True).splitlines()
    refused = "a size is negative or too large, or an input is null | 13 24"
    expected = int((x @ w).astype("f8").ravel() @ (np.arange(300 * 100) % 7))
    assert lines[0] == "no error 2.5 3 0.5 1 | 1 3f80 | 13 24"
    assert lines[1].startswith(f"test_export.py:{step.__code__.co_firstlineno + 1}: ")
    assert "range" in lines[1]
    assert lines[2:] == [
        refused,
        refused,
        "no error | 1 3f80 | 13 24",
        *["a buffer overlaps another input | 13 24"] * 2,
        "no error | 1 4040 | 13 24",
        "out of memory, unknown status",
        f"3 threads {expected} {expected}",
    ]


def test_an_object_for_another_architecture_holds_the_weights(tmp_path):
    bias = np.random.default_rng(0).standard_normal(5000, np.float32)
    dsl.graph(lambda x: ops.tanh(x) + bias).compile(bias).export(tmp_path / "arm.o", "aarch64")
    image = (tmp_path / "arm.o").read_bytes()
    assert image[:4] == b"\x7fELF" and image[18:20] == (183).to_bytes(2, "little")  # EM_AARCH64.
    assert image.count(bias.tobytes()) == 1


def test_what_cannot_be_exported_leaves_no_file(tmp_path, monkeypatch):
    from opweave.lowering.cpu.host import standalone

    x = np.random.default_rng(0).standard_normal(5000, np.float32)
    plain = dsl.graph(lambda y: y + x).compile(x)
    with pytest.raises(ValueError, match=r"host function 'opweave\.print'"):
        dsl.graph(lambda x: ops.print(x)).compile(x).export(tmp_path / "model.o")
    for name in ("model.h", "model", "3d.o", "opweave.o"):
        with pytest.raises(ValueError, match="cannot export to"):
            plain.export(tmp_path / name)
    with pytest.raises(ValueError, match="unknown target"):
        plain.export(tmp_path / "model.o", "z80")
    monkeypatch.setattr(standalone, "MOST_WEIGHT_BYTES", 1000)
    with pytest.raises(ValueError, match="1,000 bytes of weights at most"):
        plain.export(tmp_path / "model.o")
    assert not list(tmp_path.iterdir())
