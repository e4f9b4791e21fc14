"""An executable takes its arguments by the names of its function's parameters."""

import numpy as np
import pytest

from opweave import dsl, runtime
from opweave.errors import ArgumentError

A, B, C = (np.float32([n, 2 * n]) for n in (1, 10, 100))


@pytest.fixture(params=["compiled", "loaded"])
def compiled(request, tmp_path):
    def make(function, /, *args, static=(), **kwargs):
        executable = dsl.graph(function, static_argnames=static).compile(*args, **kwargs)
        if request.param == "loaded":
            executable.save(tmp_path / "saved")
            return runtime.load(tmp_path / "saved")
        return executable

    return make


def test_statics_and_nests_in_between(compiled):
    def f(self, mode, state, nothing, last):
        return self + 2 * state["z"] + mode * state["a"][0] - last

    state = {"z": B, "a": [C]}
    run = compiled(f, A, last=A, nothing=None, state=state, mode=3, static=["mode"])
    expected = f(C, 3, state, None, B).tolist()
    assert run(C, state, None, B).tolist() == expected
    assert run(C, last=B, nothing=None, state=state).tolist() == expected
    assert run(last=B, nothing=None, state=state, self=C).tolist() == expected
    for args, kwargs, message in [
        ((C, state, None), {"last": B, "mode": 3}, "has no argument 'mode'"),
        ((C, 3, state, None), {"last": B}, "got 'last' both by position and by keyword"),
        ((C,), {"last": B, "nothing": None}, "is missing the argument 'state'"),
        ((C, 3, state, None, B), {}, "takes 4 arguments, but got 5"),
        ((C,), {"last": B, "nothing": None, "state": B}, "was compiled for arguments like"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            run(*args, **kwargs)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, *, scale, bias: x * scale + bias,
        lambda x, skipped=None, scale=1, bias=0: x * scale + bias,
        lambda x, **more: x * more["scale"] + more["bias"],
    ],
    ids=["keyword-only", "after a default", "variadic"],
)
def test_keywords_whose_order_is_in_doubt_are_not_taken_by_position(compiled, f):
    run = compiled(f, A, scale=A, bias=A)
    assert run(A, scale=B, bias=C).tolist() == run(bias=C, x=A, scale=B).tolist() == [110, 240]
    with pytest.raises(ArgumentError, match="takes bias, scale by keyword only"):
        run(A, B, C)


def test_keywords_in_the_functions_order_are_taken_by_position_too(compiled):
    run = compiled(lambda x, *, a, b: x * a + b, A, b=A, a=A)
    assert run(A, B, C).tolist() == run(A, B, b=C).tolist() == [110, 240]


def test_some_arguments_have_no_keyword(compiled):
    run = compiled(lambda x, /, *rest, **more: x * rest[0] + more["x"], A, A, x=A)
    assert run(A, B, x=C).tolist() == [110, 240]
    with pytest.raises(ArgumentError, match="missing the argument <1>, which has no keyword"):
        run(A, x=C)
