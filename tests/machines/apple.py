"""What Apple's GPUs lack, taken away from another GPU: f64, and atomics on 64 bits."""

from dataclasses import replace
from unittest import mock

from opweave.compiler import compiling

WIDE = ("Float64", "Int64Atomics", "cl_khr")


def narrowed(target):
    features = tuple(x for x in target.features if not any(word in x for word in WIDE))
    return replace(target, features=features, becomes_metal=True)


def narrowing():
    """A context in which code is compiled for each GPU as if it lacked them."""
    real = compiling.target_of
    return mock.patch.object(compiling, "target_of", lambda gpu: narrowed(real(gpu)))
