"""What is checked of a case: values, derivatives, batching and IR. Each check asserts."""

from dataclasses import replace

import numpy as np
import torch
from internals import launches, traced

from opweave import dsl
from opweave.compiler.pipeline import run_passes
from opweave.dialect import mlir
from opweave.dialect.text.parsing import parse
from opweave.dsl import ops
from opweave.passes.module import Module
from table.harness import SIZES, as_list, mismatch, widen

LANES = 3


def _graph(case, fn, specs, device="cpu", passes=()):
    """`fn` as a graph, which is compiled only once if the case has symbolic dims."""
    inputs = [spec.signature() for spec in specs] if case.symbolic else None
    options = {"inputs": inputs, "weights": case.weights, "device": device, "passes": passes}
    return dsl.graph(lambda *xs: tuple(as_list(fn(*xs))), **options)


def _arguments(specs, arrays, device="cpu"):
    pairs = zip(specs, arrays, strict=True)
    return [dsl.Buffer(array, device) if spec.mutable else array.copy() for spec, array in pairs]


def _compile(case, fn, specs, device="cpu", passes=()):
    """A function that gives the outputs, then the final contents of each buffer argument."""
    graph = _graph(case, fn, specs, device, passes)

    def call(*arrays):
        args = _arguments(specs, arrays, device)
        outputs = [np.asarray(y) for y in graph(*args)]
        for spec, arg, array in zip(specs, args, arrays, strict=True):
            if spec.mutable:
                outputs.append(np.asarray(arg))
            else:
                assert arg.tobytes() == array.tobytes(), "an input array was modified"
        return outputs

    return call


def _assert_match(case, what, got, want, gradient=False):
    problem = mismatch(case, got, want, gradient)
    assert problem is None, f"{what}: {problem}"


def check_values(case, device="cpu", passes=()):
    run = _compile(case, case.build, case.inputs, device, passes)
    for arrays in case.samples():
        _assert_match(case, "value", run(*arrays), case.expected(arrays))


def check_values_by(run, case):
    """`run(graph, *args)` gives the outputs, then the final contents of each buffer."""
    graph = _graph(case, case.build, case.inputs)
    for arrays in case.samples():
        found = run(graph, *_arguments(case.inputs, arrays))
        _assert_match(case, "value", found, case.expected(arrays))


def launches_of(case, device):
    graph = _graph(case, case.build, case.inputs, device)
    return launches(graph, *_arguments(case.inputs, case.samples()[0]))


def check_ir(case):
    """Each stage parses back, which runs the verifiers, and then prints as it did."""
    graph = _graph(case, case.build, case.inputs)
    args = _arguments(case.inputs, case.samples()[0])
    for stage in ("traced", "fused", "linalg"):
        text = graph.mlir(*args, stage=stage)
        assert mlir.to_text(parse(text, stage)) == text


def check_upstream(case):
    """With none of our ops left, the IR gives the outputs and then the buffers that change."""
    graph, samples = _graph(case, case.build, case.inputs), case.samples()
    function = traced(graph, *_arguments(case.inputs, samples[0]))
    text = mlir.to_text(run_passes(["fuse", "to-upstream"], Module([function])))
    assert '"ow.' not in text and "!ow." not in text
    for arrays in samples:
        got = as_list(dsl.from_mlir(text)(*arrays))
        _assert_match(case, "value", got, case.expected(arrays)[: len(got)])


def _float_outputs(case):
    return [i for i, y in enumerate(case.expected(case.samples()[0])) if y.dtype.kind == "f"]


def _float_part(case, fn, xs, outputs):
    """`fn` as a function from the case's float inputs to some outputs, and those inputs."""

    def part(*primals):
        replaced = dict(zip(case.wrt, primals, strict=True))
        ys = as_list(fn(*(replaced.get(i, x) for i, x in enumerate(xs))))
        return tuple(ys[i] for i in outputs)

    return part, tuple(xs[i] for i in case.wrt)


def _random_like(rng, arrays):
    return [np.array(rng.standard_normal(array.shape), array.dtype) for array in arrays]


def _reference(case, derivative, arrays, outputs, seeds, like):
    """`derivative(function, primals, seeds)` of the float64 reference, with `like`'s dtypes."""
    part, primals = _float_part(case, case.ref, [widen(array) for array in arrays], outputs)
    _, results = derivative(part, primals, tuple(map(widen, seeds)))
    want = [y.numpy(force=True).astype(x.dtype) for y, x in zip(results, like, strict=True)]
    assert all(np.isfinite(y).all() for y in want), "the case needs grad=False"
    return want


def check_derivatives(case, device="cpu"):
    """Reverse and forward mode along random directions, and the primal results of both."""
    outputs, count, floats = _float_outputs(case), len(case.inputs), len(case.wrt)
    # A cotangent whose shape is not static is made in the graph, as cos(output).
    derived = case.symbolic or case.dynamic

    def both_modes(*args):
        part, primals = _float_part(case, case.build, args[:count], outputs)
        ys, pullback = dsl.vjp(part, *primals)
        cotangents = tuple(map(ops.cos, ys)) if derived else args[count + floats :]
        again, pushed = dsl.jvp(part, primals, args[count : count + floats])
        return (*pullback(cotangents), *pushed, *ys, *again)

    tangent_specs = [case.inputs[i] for i in case.wrt]
    cotangent_specs = [] if derived else tangent_specs[:1] * len(outputs)  # Types are inferred.
    run = _compile(case, both_modes, case.inputs + tangent_specs + cotangent_specs, device)
    rng, autograd = case.rng("derivatives"), torch.autograd.functional
    for arrays in case.samples():
        expected = case.expected(arrays)
        xs, ys = [arrays[i] for i in case.wrt], [expected[i] for i in outputs]
        tangents = _random_like(rng, xs)
        cotangents = [np.array(np.cos(y)) for y in ys] if derived else _random_like(rng, ys)
        got = run(*arrays, *tangents, *([] if derived else cotangents))
        _assert_match(case, "primal", got[floats + len(ys) :], ys + ys)
        want = _reference(case, autograd.vjp, arrays, outputs, cotangents, like=xs)
        _assert_match(case, "vjp", got[:floats], want, gradient=True)
        want = _reference(case, autograd.jvp, arrays, outputs, tangents, like=ys)
        _assert_match(case, "jvp", got[floats : floats + len(ys)], want, gradient=True)


def _torch_hessian_product(part, primals, direction):
    def loss(*xs):
        return sum(((y + 1) ** 2).sum() for y in part(*xs)) / 2

    return torch.autograd.functional.vhp(loss, primals, direction)


def check_second_derivatives(case):
    """Forward over reverse and reverse over reverse, as Hessian-vector products.

    The loss is `sum((y + 1) ** 2) / 2`. Its cotangent `y + 1` varies with the inputs, so even the
    rules of a linear op are differentiated.
    """
    outputs, count, floats = _float_outputs(case), len(case.inputs), len(case.wrt)

    def both_modes(*args):
        part, primals = _float_part(case, case.build, args[:count], outputs)

        def gradient(*xs):
            ys, pullback = dsl.vjp(part, *xs)
            return tuple(pullback(tuple(y + 1 for y in ys)))

        _, pushed = dsl.jvp(gradient, primals, args[count:])
        _, pullback = dsl.vjp(gradient, *primals)
        return (*pushed, *pullback(args[count:]))

    run = _compile(case, both_modes, case.inputs + [case.inputs[i] for i in case.wrt])
    rng = case.rng("second derivatives")
    for arrays in case.samples():
        xs = [arrays[i] for i in case.wrt]
        direction = _random_like(rng, xs)
        want = _reference(case, _torch_hessian_product, arrays, outputs, direction, like=xs)
        got = run(*arrays, *direction)
        _assert_match(case, "jvp of vjp", got[:floats], want, gradient=True)
        _assert_match(case, "vjp of vjp", got[floats:], want, gradient=True)


def check_vmap(case):
    """Every input that is not shared gets a first axis; the reference loops over it."""
    specs = [s if s.shared else replace(s, shape=(LANES, *s.shape)) for s in case.inputs]
    in_axes = tuple(None if spec.shared else 0 for spec in specs)
    run = _compile(case, dsl.vmap(case.build, in_axes), specs)
    rng = case.rng("lanes")
    for sizes in SIZES if case.symbolic else SIZES[:1]:
        columns = [
            [spec.draw(rng, sizes)] * LANES
            if spec.shared
            else [spec.draw(rng, sizes) for _ in range(LANES)]
            for spec in case.inputs
        ]
        pairs = zip(specs, columns, strict=True)
        got = run(*(column[0] if spec.shared else np.stack(column) for spec, column in pairs))
        lanes = [case.expected(arrays) for arrays in zip(*columns, strict=True)]
        _assert_match(case, "vmap", got, [np.stack(ys) for ys in zip(*lanes, strict=True)])
