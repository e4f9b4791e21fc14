"""Fits a Gaussian process to noisy samples, by the gradient of its marginal likelihood."""

from dataclasses import dataclass

import opweave.numpy as np


@dataclass
class Kernel:
    """The logarithms of a squared-exponential kernel's parameters."""

    length: float
    height: float
    noise: float

    def __call__(self, a, b):
        distance = (a[:, None] - b[None, :]) / np.exp(self.length)
        return np.exp(2 * self.height - distance**2 / 2)

    def factor(self, x):
        return np.linalg.cholesky(self(x, x) + np.exp(2 * self.noise) * np.eye(len(x)))


def negative_log_likelihood(kernel, x, y):
    factor = kernel.factor(x)
    whitened = np.linalg.solve_triangular(factor, y, lower=True)
    return whitened @ whitened / 2 + np.log(np.diag(factor)).sum() + len(x) / 2 * np.log(2 * np.pi)


@np.jit(static_argnames="steps")
def fit(kernel, x, y, steps=200, rate=0.05):
    """Descends with momentum. The whole loop is one compiled call."""

    def step(state, _):
        kernel, velocity = state
        loss, slope = np.value_and_grad(negative_log_likelihood)(kernel, x, y)
        velocity = np.tree_map(lambda v, g: 0.8 * v - rate * g / len(x), velocity, slope)
        return (np.tree_map(np.add, kernel, velocity), velocity), loss

    (kernel, _), losses = np.scan(step, (kernel, np.tree_map(np.zeros_like, kernel)), length=steps)
    return kernel, losses


@np.jit
def predict(kernel, x, y, points):
    """The mean and the standard deviation of the function at `points`."""
    factor, cross = kernel.factor(x), kernel(x, points)
    mean = cross.T @ np.linalg.cho_solve((factor, True), y)
    explained = np.linalg.solve_triangular(factor, cross, lower=True)
    return mean, np.sqrt(np.exp(2 * kernel.height) - (explained**2).sum(axis=0))


def truth(x):
    return np.sin(2 * x) + x / 3


def main(samples=200):
    places, noise = np.random.split(np.random.key(0))
    x = np.random.uniform(places, (samples,), minval=-3, maxval=3)
    y = truth(x) + 0.1 * np.random.normal(noise, x.shape)

    kernel, losses = fit(Kernel(length=0.0, height=0.0, noise=-1.0), x, y)
    points = np.linspace(-3, 3, 50)
    mean, spread = predict(kernel, x, y, points)
    errors = abs(mean - truth(points))
    print(f"loss {losses[0]:.1f} -> {losses[-1]:.1f}")
    print(f"length {np.exp(kernel.length):.2f}, noise {np.exp(kernel.noise):.3f} (truly 0.1)")
    print(f"mean error {errors.mean():.3f}; {(errors < 2 * spread).mean():.0%} within 2 deviations")
    return kernel, errors


if __name__ == "__main__":
    main()
