"""Ops of your own: a compiled Python kernel, one that updates a buffer, and a host callback."""

import numpy as np

from opweave import dsl
from opweave.dsl import DType, TensorType, ops


@dsl.register_kernel("squared_distances")
def squared_distances(at, points, centres):
    i, j = at
    return ops.sum_over(points.shape[1], lambda k: (points[i, k] - centres[j, k]) ** 2)


@dsl.register_kernel("diffuse")
def diffuse(at, heat, *, rate):
    (i,) = at
    return heat[i] + rate * (heat.get(i - 1) - 2 * heat[i] + heat.get(i + 1))


@dsl.register_callback("log_determinant")
def log_determinant(matrix):
    return np.linalg.slogdet(matrix).logabsdet


@dsl.register_callback("inverse")
def inverse(matrix):
    return np.linalg.inv(matrix)


@log_determinant.vjp
def _(inputs, outputs, cotangents):
    (inverted,) = ops.custom("inverse", None, inputs, [inputs[0].type])
    return cotangents[0] * inverted.T


@dsl.graph(inputs=["f32[n, width]"])
def similarities(points):
    square = TensorType(DType.float32, [points.shape[0]] * 2)
    (distances,) = ops.custom("squared_distances", None, [points, points], [square])
    return ops.exp(-distances)


@dsl.graph
def cool(heat):
    ops.inplace_custom("diffuse", None, [heat], parameters={"rate": 0.25})


@dsl.graph
def diversity(points):
    """Large when the points are far apart."""
    return ops.custom("log_determinant", None, [similarities(points)], ["f32[]"])[0]


def main() -> None:
    points = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)
    offsets = points[:, None] - points
    expected = np.exp(-(offsets**2).sum(-1))
    np.testing.assert_allclose(similarities(points), expected, atol=1e-5)
    print(f"similarities: as NumPy's, in {len(similarities.compile().kernels)} kernel")

    heat = dsl.Buffer(np.array([0, 0, 16, 0, 0], np.float32))
    cool(heat)
    cool(heat)
    print("heat after two steps:", heat.tolist())

    # The callback's rule and the kernel's derived one meet in one gradient.
    gradient = dsl.grad(diversity)(points)
    by_hand = -4 * np.einsum("ij,ijk->ik", np.linalg.inv(expected) * expected, offsets)
    np.testing.assert_allclose(gradient, by_hand, atol=1e-3)
    print(f"diversity: {float(diversity(points)):.4f}, with the gradient that NumPy gives")


if __name__ == "__main__":
    main()
