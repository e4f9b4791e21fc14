"""Fits the rates of a predator-prey model by gradient descent through an adaptive-step solver.

The solver is an `ops.while_loop` whose trip count depends on the rates and has no bound.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave import dsl
from opweave.dsl import ops, optim

NAMES = "prey growth", "predation", "predator death", "predator growth"
TRUE_RATES = np.array([1.5, 1.0, 3.0, 1.0])
FIRST_GUESS = np.array([1.1, 0.7, 2.2, 1.3])
START = np.array([1.0, 1.0])
TIMES = np.linspace(0.2, 4.0, 20)
OPTIMIZER = optim.AdamW(betas=(0.9, 0.99), weight_decay=0.0)


def lotka_volterra(rates: Any, y: Any) -> Any:
    prey, predators = y
    return y * ops.stack([rates[0] - rates[1] * predators, rates[3] * prey - rates[2]])


def bogacki_shampine(slope: Callable[[Any], Any], y: Any, h: Any) -> tuple[Any, Any]:
    """A third-order step of size `h`, and its distance from a second-order one."""
    k1 = slope(y)
    k2 = slope(y + h / 2 * k1)
    k3 = slope(y + 3 * h / 4 * k2)
    after = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
    return after, h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(after)) / 72


def solve(rates: Any, times: Any, tolerance: float = 1e-6) -> tuple[Any, Any]:
    """The populations at each of the ascending `times`, and how many steps were tried."""

    def until(state: Sequence[Any], end: Any) -> tuple[Sequence[Any], Any]:
        def attempt(t: Any, y: Any, h: Any, tries: Any) -> list[Any]:
            size = ops.min(h, end - t)
            after, error = bogacki_shampine(lambda y: lotka_volterra(rates, y), y, size)
            # The step size is a choice of the solver, not a part of the model.
            excess = ops.stop_gradient(ops.max(abs(error) / (1 + abs(y)))[0] / tolerance)
            factor = ops.min(ops.max(0.9 * excess ** (-1 / 3), 0.2), 5.0)
            rejected = excess > 1  # A NaN is accepted, and then ends the loop.
            next_h = ops.where(rejected | (size == h), size * factor, h)
            return [
                ops.where(rejected, t, t + size),
                ops.where(rejected, y, after),
                next_h,
                tries + 1,
            ]

        state = ops.while_loop(state, lambda t, *_: t < end, attempt)
        return state, state[1]

    first = [np.float64(0), START, np.float64(0.1), 0]
    (*_, tries), populations = ops.scan(until, first, times)
    return populations, tries


def misfit(log_rates: Any, observed: Any) -> tuple[Any, Any]:
    """The mean squared error, and the solver's tries. Logarithms keep the rates positive."""
    populations, tries = solve(ops.exp(log_rates), TIMES)
    return ops.mean((ops.log(populations) - ops.log(observed)) ** 2, axis=None).reshape([]), tries


def fit_step(log_rates: Any, state: Any, observed: Any, lr: Any) -> Any:
    found, gradient = dsl.value_and_grad(misfit, has_aux=True)(optim.load(log_rates), observed)
    OPTIMIZER.step(log_rates, gradient, state, lr)
    return found


@dsl.graph
def observe(rates: Any, noise: Any, seed: Any) -> Any:
    populations, _ = solve(rates, TIMES)
    return populations * ops.exp(noise * ops.random_normal(seed, populations.shape, rates.dtype))


def fit(observed: Any, steps: int, device: str = "cpu") -> Any:
    log_rates = dsl.Buffer(np.log(FIRST_GUESS), device)
    state, advance = OPTIMIZER.init(log_rates), dsl.graph(fit_step, device=device)
    for step in range(steps):
        loss, tries = advance(log_rates, state, observed, 0.05 * (1 - step / steps))
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step:4}  loss {loss:.6f}  solver steps {tries}")
    return np.exp(np.asarray(log_rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="steps of gradient descent")
    parser.add_argument("--noise", type=float, default=0.02, help="relative error of the data")
    parser.add_argument("--seed", type=int, default=0, help="decides the noise")
    parser.add_argument(
        "--device", default="cpu", help="cpu, cuda, vulkan or opencl (default: %(default)s)"
    )
    args = parser.parse_args()
    rates = fit(observe(TRUE_RATES, args.noise, args.seed), args.steps, args.device)
    print(f"\n{'':16}{'guess':>8}{'fitted':>8}{'true':>8}")
    for name, *row in zip(NAMES, FIRST_GUESS, rates, TRUE_RATES, strict=True):
        print(f"{name:16}" + "".join(f"{rate:8.3f}" for rate in row))


if __name__ == "__main__":
    main()
