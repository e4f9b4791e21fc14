"""The model, training step and checkpoints behind train_gpt.py."""

import dataclasses
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import optree
import safetensors
import safetensors.numpy

from opweave import dsl
from opweave.dsl import DType, ops, optim

Tokens = npt.NDArray[np.int64]
Tree = Any

OPTIMIZER = optim.AdamW(betas=(0.9, 0.99), weight_decay=0.01)
MAX_GRAD_NORM = 1.0
WARMUP_STEPS = 60  # A shorter one is unstable enough to amplify rounding a thousandfold.
DECAY_STEPS = 500


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything but the text that decides a run's numbers."""

    alphabet: str
    layers: int = 2
    heads: int = 4
    width: int = 96
    context: int = 64
    batch: int = 16
    lr: float = 3e-3
    dropout: float = 0.05
    bf16: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "width", "context", "batch"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and less than 1")
        if not 0 < self.lr < math.inf or not 0 <= self.seed < 2**63:
            raise ValueError("lr must be positive, and seed from 0 to 2**63 - 1")

    def encode(self, text: str) -> Tokens:
        if unknown := set(text) - set(self.alphabet):
            raise ValueError(f"the model does not know the characters {''.join(sorted(unknown))!r}")
        numbers = {character: i for i, character in enumerate(self.alphabet)}
        return np.array([numbers[character] for character in text], np.int64)


def initial_params(config: Config) -> Tree:
    rng, width = np.random.default_rng(config.seed), config.width

    def matrix(rows: int, columns: int) -> npt.NDArray[np.float32]:
        return 0.02 * rng.standard_normal((rows, columns), np.float32)

    def norm() -> Tree:
        return {"gamma": np.ones(width, np.float32), "beta": np.zeros(width, np.float32)}

    def block() -> Tree:
        return {
            "attention_norm": norm(),
            "qkv": matrix(width, 3 * width),
            "mix": matrix(width, width),
            "mlp_norm": norm(),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
        }

    return {
        "characters": matrix(len(config.alphabet), width),
        "positions": matrix(config.context, width),
        "blocks": [block() for _ in range(config.layers)],
        "norm": norm(),
    }


def logits(config: Config, params: Tree, tokens: Any, keys: Any = None) -> Any:
    """f32 scores for the character after each of `tokens`. Dropout needs a key for each window."""
    if config.bf16:
        params = optim.cast_floats(params, DType.bfloat16)

    def norm(x: Any, weights: Tree) -> Any:
        return ops.layer_norm(x, weights["gamma"], weights["beta"], 1e-5)

    def drop(x: Any, site: int) -> Any:
        def one(window: Any, key: Any) -> Any:
            return ops.dropout(window, ops.fold_in(key, site), config.dropout)

        return x if keys is None else dsl.vmap(one)(x, keys)

    x = ops.gather(params["characters"], tokens, axis=0) + params["positions"]
    for i, block in enumerate(params["blocks"]):
        qkv = norm(x, block["attention_norm"]) @ block["qkv"]
        heads = qkv.reshape([*tokens.shape, 3, config.heads, -1]).permute([2, 0, 3, 1, 4])
        seen = ops.attention(*heads, is_causal=True).transpose(1, 2).reshape(x.shape)
        x = x + drop(seen @ block["mix"], 2 * i)
        hidden = ops.gelu(norm(x, block["mlp_norm"]) @ block["up"])
        x = x + drop(hidden @ block["down"], 2 * i + 1)
    return ops.cast(norm(x, params["norm"]) @ params["characters"].T, DType.float32)


def make_step(config: Config, world: dsl.World, device: str = "cpu") -> Callable[..., dsl.Array]:
    """One native call that finds the gradient, averages it over the ranks and applies it."""

    def loss_of(params: Tree, windows: Any, keys: Any) -> Any:
        return ops.cross_entropy(logits(config, params, windows[:, :-1], keys), windows[:, 1:])

    @dsl.graph(device=device)
    def train_step(params: Tree, state: Tree, windows: Any, numbers: Any, lr: Any) -> Any:
        # By a window's number in the whole batch, so that any count of ranks drops the same.
        keys = ops.fold_in(ops.fold_in(config.seed, ops.buffer_load(state["step"])), numbers)
        mine = dsl.value_and_grad(loss_of)(optim.load(params), windows, keys)
        loss, grads = optim.mean_over_ranks(mine, world)
        grads, _ = optim.clip_grad_norm(grads, MAX_GRAD_NORM)
        OPTIMIZER.step(params, grads, state, lr)
        return loss

    return train_step


def batch_at(config: Config, tokens: Tokens, step: int) -> Tokens:
    """Windows of the text. They depend on the step alone, so a resumed run sees the same ones."""
    rng = np.random.default_rng([config.seed, step + 1])
    starts = rng.integers(len(tokens) - config.context, size=(config.batch, 1))
    return tokens[starts + np.arange(config.context + 1)]


def lr_at(config: Config, step: int) -> float:
    """A warm-up, then a decay that does not depend on how long the run will be."""
    return config.lr * min((step + 1) / WARMUP_STEPS, 1) / math.sqrt(1 + step / DECAY_STEPS)


class Run:
    """A model in training, with its optimiser state and its loss at every step so far.

    Under `mpiexec`, every rank holds all of that, and works on an equal share of each batch.
    """

    def __init__(self, config: Config, world: dsl.World | None = None, device: str = "cpu") -> None:
        self.config, self.device, world = config, device, world or dsl.world()
        if config.batch % world.size:
            raise ValueError(f"{world.size} ranks do not divide a batch of {config.batch}")
        self.share = np.split(np.arange(config.batch), world.size)[world.rank]
        self.params = optim.buffers(initial_params(config), device)
        self.state = OPTIMIZER.init(self.params)
        self.losses: list[float] = []
        self.train_step = make_step(config, world, device)

    def advance(self, tokens: Tokens) -> float:
        step = len(self.losses)
        windows, lr = batch_at(self.config, tokens, step)[self.share], lr_at(self.config, step)
        loss = self.train_step(self.params, self.state, windows, self.share, lr)
        self.losses.append(float(loss))
        return self.losses[-1]

    def tensors(self) -> dict[str, npt.NDArray[Any]]:
        """Each buffer by name: a live view on the CPU, and a copy from a GPU."""
        paths, leaves, _ = optree.tree_flatten_with_path(
            {"params": self.params, "state": self.state}
        )
        return {".".join(map(str, p)): np.asarray(x) for p, x in zip(paths, leaves, strict=True)}

    def save(self, path: Path) -> None:
        """Writes beside `path` and then renames, so that a crash leaves the old file whole."""
        contents = safetensors.numpy.save(
            self.tensors() | {"losses": np.array(self.losses, np.float32)},
            {"config": json.dumps(dataclasses.asdict(self.config))},
        )
        partial = path.with_name(path.name + ".partial")
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)

    @staticmethod
    def load(path: Path, device: str = "cpu") -> "Run":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                run = Run(Config(**json.loads(file.metadata()["config"])))
                for name, view in run.tensors().items():
                    view[...] = file.get_tensor(name).reshape(view.shape)
                run.losses = file.get_tensor("losses").tolist()
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a checkpoint of this model: {error}") from None
        run.params, run.state = optim.buffers((run.params, run.state), device)
        run.device, run.train_step = device, make_step(run.config, dsl.world(), device)
        return run

    def sample(self, prompt: str, length: int, temperature: float = 0.8) -> str:
        config = self.config

        @dsl.graph(device=self.device)
        def next_token(params: Tree, window: Any, last: Any, count: Any) -> Any:
            scores = logits(config, optim.load(params), window)[0, last]
            # The largest score after Gumbel noise is a draw from the softmax.
            uniform = ops.random_uniform(ops.fold_in(~config.seed, count), scores.shape)
            return ops.argmax(scores / temperature - ops.log(-ops.log(uniform)))

        tokens = config.encode(prompt).tolist()
        for count in range(length):
            recent = tokens[-config.context :]
            # Attention is causal, so the padding on the right is never seen.
            window = np.pad([recent], [(0, 0), (0, config.context - len(recent))])
            tokens.append(next_token(self.params, window, len(recent) - 1, count).item())
        return "".join(config.alphabet[token] for token in tokens)
