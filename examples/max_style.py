"""A small transformer language model, written as for MAX and checked against NumPy.

Only the imports differ from a MAX program. One subgraph serves every layer, and one compile
serves every sequence length.
"""

import numpy as np

from opweave.dsl import (
    CPU,
    DeviceRef,
    DType,
    Graph,
    InferenceSession,
    Tensor,
    TensorType,
    TensorValue,
    Weight,
    ops,
)

VOCABULARY, WIDTH, HEADS, LAYERS, EPSILON = 100, 32, 4, 2, 1e-5
HEAD = WIDTH // HEADS
DEVICE = DeviceRef.CPU()
LAYER_SHAPES = {
    "gamma": [WIDTH],
    "beta": [WIDTH],
    "qkv": [WIDTH, 3 * WIDTH],
    "out": [WIDTH, WIDTH],
    "up": [WIDTH, 4 * WIDTH],
    "down": [4 * WIDTH, WIDTH],
}


def layer(x: TensorValue) -> TensorValue:
    """Causal attention and a feed-forward network, side by side."""
    w = {name: Weight(name, DType.float32, shape, DEVICE) for name, shape in LAYER_SHAPES.items()}
    length = x.shape[0]
    normal = ops.layer_norm(x, w["gamma"], w["beta"], EPSILON)
    q, k, v = (
        part.reshape([length, HEADS, HEAD]).transpose(0, 1)
        for part in ops.chunk(normal @ w["qkv"], 3, axis=-1)
    )
    position = ops.range(0, length, 1, out_dim=length, dtype=DType.int64, device=DEVICE)
    visible = ops.unsqueeze(position, 1) >= position
    scores = ops.where(visible, q @ k.transpose(-1, -2) / HEAD**0.5, -np.inf)
    mixed = (ops.softmax(scores) @ v).transpose(0, 1).reshape([length, WIDTH])
    return x + mixed @ w["out"] + ops.relu(normal @ w["up"]) @ w["down"]


def build() -> Graph:
    embedding = Weight("embedding", DType.float32, [VOCABULARY, WIDTH], DEVICE)
    with Graph("model", input_types=[TensorType(DType.int64, ["length"], DEVICE)]) as graph:
        x = ops.gather(embedding, graph.inputs[0].tensor, axis=0)
        block = graph.add_subgraph("layer", forward=layer, input_types=[x.type])
        for number in range(LAYERS):
            x = ops.call(block, x, prefix=f"layers.{number}.")[0].tensor
        graph.output(x @ embedding.T)
    return graph


def reference(weights: dict[str, np.ndarray], tokens: np.ndarray) -> np.ndarray:
    x, length = weights["embedding"][tokens], len(tokens)
    for number in range(LAYERS):
        w = {name: weights[f"layers.{number}.{name}"] for name in LAYER_SHAPES}
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON)
        normal = unit * w["gamma"] + w["beta"]
        q, k, v = (normal @ w["qkv"]).reshape(length, 3, HEADS, HEAD).transpose(1, 2, 0, 3)
        shares = np.tril(np.exp(q @ k.mT / HEAD**0.5))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(length, WIDTH)
        x = x + mixed @ w["out"] + np.maximum(normal @ w["up"], 0) @ w["down"]
    return x @ weights["embedding"].T


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = {"embedding": [VOCABULARY, WIDTH]} | {
        f"layers.{number}.{name}": shape
        for number in range(LAYERS)
        for name, shape in LAYER_SHAPES.items()
    }
    weights = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    model = InferenceSession(devices=[CPU()]).load(build(), weights_registry=weights)
    for length in (1, 7, 40):
        tokens = rng.integers(VOCABULARY, size=length)
        logits = model.execute(Tensor.from_numpy(tokens))[0].to_numpy()
        expected = reference(weights, tokens)
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        print(f"{length:2} tokens: logits within {abs(logits - expected).max():.1e} of NumPy's")


if __name__ == "__main__":
    main()
