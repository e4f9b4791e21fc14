"""Inputs that carry more than their bytes are honoured or refused."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.testing._internal.two_tensor import TwoTensor

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import ArgumentError

X = np.float32([1, -2, 3])
returned = []


@dsl.register_callback("unusual_array")
def _(x):
    return returned.pop()


def through_a_callback(array):
    returned.append(array)
    return dsl.graph(lambda x: ops.custom("unusual_array", None, [x], [x.type])[0])(X)


identity = dsl.graph(lambda x: x * 1)
WAYS_IN = {
    "argument": lambda array: (identity(X), identity(array))[1],
    "captured": lambda array: dsl.graph(lambda: ops.mul(array, 1))(),
    "named": lambda array: dsl.graph(
        lambda: ops.constant_external("w", dsl.TensorType.parse("f32[3]")), weights={"w": array}
    )(),
    "buffer": dsl.Buffer,
    "callback": through_a_callback,
}


class Metres(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_what_the_bytes_do_not_say_is_refused(way):
    for array in (np.ma.masked_less(X, 0), X.view(Metres), TwoTensor(torch.ones(3), torch.ones(3))):
        with pytest.raises(ArgumentError, match=r"mask|arithmetic of its own"):
            way(array)


@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_or_is_honoured(way):
    negated = torch.complex(torch.zeros(3), -torch.tensor(X)).conj().imag
    assert negated.is_neg()
    for array in (np.ma.masked_greater(X, 5), negated):
        assert_array_equal(way(array), X)
    assert_array_equal(way(torch._efficientzerotensor(3)), [0, 0, 0])


def test_a_mask_is_found_in_a_list_and_in_shared_memory():
    masked = np.ma.masked_less(X, 0)
    with pytest.raises(ArgumentError, match="mask"):
        dsl.graph(lambda: ops.constant([masked, masked]))()
    with pytest.raises(ArgumentError, match="mask"):
        dsl.Buffer.sharing(masked)


def test_buffers_that_overlap_are_refused():
    g, memory = dsl.graph(lambda a, b: ops.buffer_store(a, b[...] * 2)), np.ones(8, np.float32)
    g(dsl.Buffer.sharing(memory[:4]), dsl.Buffer.sharing(memory[4:]))
    with pytest.raises(ArgumentError, match="a and b overlap"):
        g(dsl.Buffer.sharing(memory[:4]), dsl.Buffer.sharing(memory[3:7]))
    assert memory.tolist() == [2] * 4 + [1] * 4
