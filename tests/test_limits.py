"""The limits in `docs/limits.md`: what is just inside works, and what is past is soon refused."""

import functools
import os
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.cli.main import main
from opweave.cli.opt_tool import driver
from opweave.dsl import DType, TensorType, ops
from opweave.errors import OpweaveError

X = np.arange(3, dtype=np.float32)


def branches(depth, x):
    if depth == 0:
        return x + 1
    return ops.cond(x > 0, [x.type], lambda: branches(depth - 1, x), lambda: x)[0]


def loops(depth, x):
    if depth == 0:
        return x + 1
    return ops.while_loop([x, 0], lambda x, i: i < 1, lambda x, i: [loops(depth - 1, x), i + 1])[0]


def traced(function, *inputs):
    return lambda: dsl.graph(function, inputs=inputs).mlir()


def typed(size):
    return lambda: TensorType.parse(f"f32[{size}]")


def parsed(line, before="", kind="tensor<f32>"):
    text = f"{before}func.func @main(%x: {kind}) {{\n{line}\nreturn\n}}"
    return lambda: dsl.from_mlir(text)


def aliases(count, form):
    return "#a0 = 1\n" + "".join(f"#a{i + 1} = {form.format(f'#a{i}')}\n" for i in range(count))


def repeated(count, step, start):
    return functools.reduce(lambda x, _: step(x), range(count), start)


SPLAT = "tensor<100000x100000xi1>"
CONSTANT = f'"ow.constant"() {{value = dense<true> : {SPLAT}}} : () -> {SPLAT}'
PAST = [
    ("32 axes", typed(", ".join("1" * 33))),
    ("2..60 elements", typed(f"{2**30}, {2**31}")),
    ("2000 characters", typed("n" * 2000)),
    ("2,000 characters", typed("*".join(f"(a{i} + b{i})" for i in range(100)))),
    ("2,000 characters", typed(functools.reduce("max(n{1}, {0})".format, range(100), "n"))),
    ("4,096 terms", typed(f"({'*'.join('z' * 60)}) // (z + a + b + c + d + e + f)")),
    ("4,096 terms", traced(lambda x: repeated(40, lambda n: n * n + 1, x.shape[0]), "f32[n]")),
    ("beyond 2..63", typed(f"n * {2**64}")),
    ("cannot be divided by 0", typed("n // 0")),
    ("Python identifier", typed("n\N{MULTIPLICATION SIGN}2")),
    ("fit in 64 bits", traced(lambda x: ops.max_pool2d(x, (1, 1), 2**64), "f32[1, 1, 1, 1]")),
    ("at most 65,536", traced(lambda x: ops.chunk(x, 10**8), f"f32[{10**8}]")),
    ("nest 64 deep", traced(lambda x: branches(65, x), "f32[]")),
    ("256 brackets", lambda: dsl.from_mlir("module {" * 10**5 + "}" * 10**5)),
    ("256 brackets", parsed("", kind="tuple<" * 10**5)),
    ("256 brackets", parsed("", kind="() -> (" * 10**5)),
    ("256 brackets", parsed("", f"#m = affine_map<(d0) -> ({'- ' * 10**5}d0)>")),
    ("256 brackets", parsed("", aliases(5000, "[{0}]"))),
    ("alias may expand", parsed("", aliases(60, "[{0}, {0}]"))),
    ("1,048,576 results", parsed('"ow.exp"(%y#4000000000) : (tensor<f32>) -> tensor<f32>')),
    ("67,108,864 elements", parsed(CONSTANT)),
    ("1:34: error: this string is not UTF-8", parsed("", kind='tensor<?xi8,["\\FF"]>')),
    ("2:4: error: this is not a Unicode", parsed("// \udc80")),
]  # fmt: skip


@pytest.mark.parametrize(("message", "attempt"), PAST, ids=[message for message, _ in PAST])
def test_past_a_limit(message, attempt):
    start = time.process_time()
    with pytest.raises(OpweaveError, match=message):
        attempt()
    assert time.process_time() - start < 3


def test_the_deepest_nesting_compiles_and_reads_back():
    graph = dsl.graph(lambda x: branches(64, x) * loops(64, x), inputs=["f32[]"])
    assert dsl.from_mlir(graph.mlir())(2.0).item() == 9


def test_brackets_in_strings_and_comments_do_not_count():
    name = '("[{<\\' * 300
    graph = dsl.graph(lambda: ops.constant_external(name, TensorType("f32", [3])) * 2)
    assert_array_equal(dsl.from_mlir(f"// {'(' * 300}\n{graph.mlir()}", {name: X})(), X * 2)


def test_the_highest_rank_and_the_longest_sum():
    x = X.reshape(3, *[1] * 31)
    assert_array_equal(dsl.graph(lambda x: ops.permute(x, range(31, -1, -1)) + 1)(x), x.T + 1)
    assert str(typed("+".join("n" * 990))()) == "f32[990 * n]"


@pytest.mark.parametrize("size", [3, "n"])
def test_any_python_integer_bounds_a_slice(size):
    def cuts(x):
        return x[: 2**64], x[-(10**30) :], x[2**64 + 1 :], x[:: 2**70], x[:: -(2**70)]

    for found, expected in zip(dsl.graph(cuts, inputs=[f"f32[{size}]"])(X), cuts(X), strict=True):
        assert_array_equal(found, expected)
    with pytest.raises(IndexError, match=f"index {2**64 + 1} is out of range"):
        dsl.graph(lambda x: x[2**64 + 1], inputs=[f"f32[{size}]"])(X)


@pytest.mark.parametrize("value", [2**63 + 5, 2**64 - 1, 10**30, -(10**30)])
def test_a_large_integer_parameter_keeps_its_value(value):
    assert dsl.graph(lambda x: ops.pad(x, [1, 0], value=value))(X)[0] == np.float32(value)


def test_symbolic_sizes_that_overflow_are_errors():
    @dsl.graph(inputs=["f32[n]", "f32[z]"])
    def huge(x, z):
        return x + 1, ops.broadcast_to(x[0], [*z.shape, *[x.shape[0]] * 4]), x + 2

    flat = dsl.graph(
        lambda x: ops.full([repeated(2, lambda n: n * n, x.shape[0])], 1, DType.int8),
        inputs=["f32[n]"],
    )
    x = np.zeros(2**16, np.float32)
    with pytest.raises(MemoryError):
        flat(x)
    with pytest.raises(ValueError, match="too big"):  # It is empty, but NumPy has no such shape.
        huge(x, x[:0])
    assert huge(X, X)[1].shape == (3,) * 5


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_mlir_files_with_any_names_line_ends_and_path(newline, tmp_path, monkeypatch, capsys):
    def größe(x):
        return x[1:] * 2

    dim = "\N{DEVANAGARI LETTER NA}\N{DEVANAGARI VOWEL SIGN II}"
    text = dsl.graph(größe, inputs=[f"f32[{dim}]"]).mlir()
    text = f"\N{BYTE ORDER MARK}// naïve\n{text}".replace("\n", newline)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my módels").mkdir()
    (source := folder / "层 one.mlir").write_bytes(text.encode())
    np.save("x.npy", X)
    assert driver.run([str(source), "--canonicalize", "-o", str(folder / "层 two.mlir")]) == 0
    for path in folder.iterdir():
        assert main(["run", str(path), "-i", "x.npy", "-o", "out put.npz"]) == 0
        assert_array_equal(np.load("out put.npz")["output0"], X[1:] * 2)
    assert_array_equal(dsl.from_mlir(text)(X), X[1:] * 2)
    source.write_bytes(text.replace("return", "retour").encode())
    assert main(["run", str(source)]) == 1
    line = text.count("\n", 0, text.index("return")) + 1
    assert f"{source}:{line}:5: error" in capsys.readouterr().err


def test_a_source_file_whose_name_is_not_utf8():
    function = eval(compile("lambda x: x + 1", os.fsdecode(b"caf\xe9.py"), "eval"))
    assert_array_equal(dsl.graph(function)(X), X + 1)
