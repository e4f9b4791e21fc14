"""Files as they come, and what is done with a loaded model."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from needs import usable
from numpy.testing import assert_allclose
from onnx_models import build, floats

from opweave import dsl, runtime
from opweave.cli.main import main
from opweave.errors import ArgumentError, DTypeError, LoadError, OpweaveError, ShapeError
from opweave.frontends.onnx import load

W, B, X = floats(40, 50), floats(50), floats(3, 40)
WANTED = np.tanh(X @ W + B)
ODD = 'a.1 */ "\\{x}\n<b>é'


def layer(name="x"):
    model = build("float[batch, 40] x", "h = Gemm(x, W, B)  y = Tanh(h)", W=W, B=B)
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    return model


def save(folder, model=None, **options):
    onnx.save(model or layer(), path := folder / "m.onnx", **options)
    return path


def external(folder):
    return save(folder, save_as_external_data=True, location="m.data", size_threshold=0)


def assert_right(results):
    assert_allclose(results[0], WANTED, atol=1e-5)


def test_inputs_go_by_position_or_name():
    model = load(layer("input.1"))
    assert type(model(X)) is list and (model.input_names, model.output_names) == (
        ["input.1"],
        ["y"],
    )
    assert_right(model(**{"input.1": X}))
    assert_right(model(X.tolist()))
    for args, kwargs, error, text in [
        ((), {}, ArgumentError, "'input.1'.* not given"),
        ((X,), {"z": X}, ArgumentError, "no input 'z'"),
        ((X.T,), {}, ShapeError, r"'input.1' is f32\[batch, 40\]"),
        ((X.astype(int),), {}, DTypeError, "input.1"),
    ]:
        with pytest.raises(error, match=text):
            model(*args, **kwargs)


def test_an_initialiser_that_is_an_input_is_optional():
    model = layer()
    model.graph.input.insert(0, onnx.helper.make_tensor_value_info("B", 1, [50]))
    assert_right(load(model)(X))
    assert_allclose(load(model)(X, 0 * B)[0], np.tanh(X @ W), atol=1e-5)


def test_derivatives_by_inputs_and_initialisers():
    model = load(layer())
    slopes = dsl.grad(lambda x, chosen: model(x, **chosen)[0].sum(axis=None).reshape([]), (0, 1))
    by_x, by_chosen = dsl.graph(slopes)(X, {"W": model.initializers["W"]})
    assert_allclose(by_x, (1 - WANTED**2) @ W.T, atol=1e-4)
    assert_allclose(by_chosen["W"], X.T @ (1 - WANTED**2), atol=1e-4)


def test_nodes_may_come_in_any_order():
    assert_right(load(build("float[3, 40] x", "y = Tanh(h)  h = Gemm(x, W, B)", W=W, B=B))(X))
    with pytest.raises(LoadError, match="nothing defines the value 'h'"):
        load(build("float x", "y = Tanh(h)"))


def test_nothing_depends_on_the_files_after_loading(tmp_path):
    model = load(external(tmp_path))
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).write_bytes(b"")
    assert_right(model(X))


def test_the_cache_notices_other_external_data(tmp_path):
    assert_right(load(path := external(tmp_path))(X))
    (data := tmp_path / "m.data").write_bytes(bytes(data.stat().st_size))
    assert not np.any(load(path)(X)[0])


def test_a_warm_start_neither_parses_nor_compiles(tmp_path):
    np.save(tmp_path / "x.npy", X)
    program = f"""if True:
        import sys, numpy as np
        from opweave.frontends.onnx import load
        model = load({str(save(tmp_path))!r})
        np.save("y.npy", model(np.load("x.npy"))[0])
        print(sorted({{"onnx", "torch_mlir"}} & set(sys.modules)))
        model.compile().save("m.opweave")"""
    options = dict(
        cwd=tmp_path, env=os.environ | {"OPWEAVE_CACHE_DIR": str(tmp_path / "cache")}, text=True
    )
    shown = [subprocess.check_output([sys.executable, "-c", program], **options) for _ in range(2)]
    assert shown == ["['onnx', 'torch_mlir']\n", "[]\n"]
    assert_right([np.load(tmp_path / "y.npy")])
    assert_right(runtime.load(tmp_path / "m.opweave")(X))


def test_every_unsupported_op_is_named_at_once():
    body = """[first] a = StringSplit(x)  [second] b = local.Unknown(x)  [third] c = Cast<to=17>(x)
        y = If<then_branch = t () => (u) { [inner] u = TfIdfVectorizer(x) },
            else_branch = e () => (v) { [odd] v = Pad<mode="spiral">(x, x) }>(x)"""
    with pytest.raises(LoadError) as raised:
        load(build("float x, string z", body))
    assert raised.value.message.splitlines()[1:] == [
        "  the element type STRING: input 'z'",
        "  StringSplit: node 'first'",
        "  local.Unknown: node 'second'",
        "  Cast to FLOAT8E4M3FN: node 'third'",
        "  TfIdfVectorizer: node 'inner'",
        "  Pad with mode 'spiral': node 'odd'",
    ]


@pytest.mark.parametrize(("opset", "text"), [(6, "Add of opset 6"), (999, "opset 999")])
def test_opsets_out_of_range(opset, text):
    with pytest.raises(LoadError, match=text):
        load(build("float x", "y = Add(x, x)", opset))


def test_a_function_that_calls_itself():
    function = '<domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }'
    with pytest.raises(LoadError, match=r"'F'.* calls itself"):
        load(build("float x", "y = local.F(x)", functions=function))


def test_files_that_are_not_whole(tmp_path):
    whole, path = layer().SerializeToString(), tmp_path / "m.onnx"
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    for data, text in [
        (whole[:5000], "truncated"),
        (whole[:2], "truncated"),
        (b"", "truncated"),
        (pointer, "Git LFS"),
    ]:
        path.write_bytes(data)
        with pytest.raises(LoadError, match=text):
            load(path)
    external(tmp_path)
    for data, text in [(b"0123", "truncated"), (pointer, "a Git LFS pointer"), (None, "missing")]:
        (tmp_path / "m.data").write_bytes(data) if data else (tmp_path / "m.data").unlink()
        with pytest.raises(LoadError, match=f"'m.data' is {text}"):
            load(path)


def test_a_damaged_file_gives_one_of_our_errors():
    body = """a = Conv<strides=[2]>(x, W)  b = Transpose<perm=[0,2,1]>(a)  s = Shape(b)
        y = Reshape(b, s)"""
    whole, rng = (
        build("float[n, 2, 9] x", body, W=floats(2, 2, 1)).SerializeToString(),
        np.random.default_rng(0),
    )
    refused = 0
    for _ in range(300):
        data = bytearray(whole)
        data[rng.integers(len(data))] = rng.integers(256)
        try:
            load(data).mlir()
        except OpweaveError:
            refused += 1
    assert 100 < refused < 300


def test_external_data_comes_only_from_the_models_folder(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    model = onnx.load(external(tmp_path), load_external_data=False)
    (inner / "link").symlink_to(tmp_path / "m.data")
    for location in ("../m.data", str(tmp_path / "m.data"), "link"):
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        (inner / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(LoadError, match="outside the model's folder"):
            load(inner / "m.onnx")


def test_a_hubs_cache_links_both_files(tmp_path):
    external(tmp_path)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(tmp_path / name)
    assert_right(load(snapshot / "m.onnx")(X))


def test_names_stay_text(tmp_path):
    proto = layer(ODD)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"n + {ODD}"
    model = load(proto)
    assert "<b>" not in model.draw()._repr_svg_()
    assert repr(model.profile(X)).count("\n") == 2
    model.compile().save(tmp_path / "m.opweave")
    assert_right(runtime.load(tmp_path / "m.opweave")(**{ODD: X}))
    model.compile().export(tmp_path / "m.o")
    assert "*in_a_1_x_b;" in (tmp_path / "m.h").read_text()


def test_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, layer("input:0"))
    np.savez("in.npz", **{"input:0": X})
    assert main(["run", "m.onnx", "-i", "in.npz", "-o", "out.npz"]) == 0
    assert_right([np.load("out.npz")["y"]])
    assert main(["compile", "m.onnx", "--size", "batch=3", "-o", "m.opweave"]) == 0
    assert_right((saved := runtime.load("m.opweave"))(X))
    assert saved.inputs[0].shape == (3, 40)
    assert main(["compile", "m.onnx", "-o", "net.o"]) == 0
    assert "dim_batch" in (tmp_path / "net.h").read_text()
    assert (
        main(["compile", "m.onnx", "-o", "m.onnx"]) == main(["run", "m.onnx", "--size", "n=1"]) == 1
    )
    assert "no dim 'n'" in capsys.readouterr().err


def test_a_model_on_a_gpu():
    assert_right(load(layer(), usable("vulkan"))(X))
