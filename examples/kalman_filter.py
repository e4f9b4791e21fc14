"""Tracks a point in a plane from noisy positions, and finds the sensor's noise by a derivative."""

import opweave.numpy as np

DT = 0.1
MOTION = np.eye(4) + DT * np.eye(4, k=2)  # The state is a position and then a velocity.
SENSOR = np.eye(2, 4)
DRIFT = np.diag(np.array([1e-4, 1e-4, 1e-2, 1e-2]))


@np.jit
def kalman_filter(readings, noise):
    """The estimate after each reading, and the logarithm of the readings' likelihood."""

    def step(belief, reading):
        mean, covariance = belief
        mean, covariance = MOTION @ mean, MOTION @ covariance @ MOTION.T + DRIFT
        surprise = reading - SENSOR @ mean
        spread = SENSOR @ covariance @ SENSOR.T + noise**2 * np.eye(2)
        gain = np.linalg.solve(spread, SENSOR @ covariance).T
        mean, covariance = mean + gain @ surprise, covariance - gain @ spread @ gain.T
        misfit = surprise @ np.linalg.solve(spread, surprise)
        log_density = -(misfit + np.linalg.slogdet(2 * np.pi * spread).logabsdet) / 2
        return (mean, covariance), (mean, log_density)

    _, (means, log_densities) = np.scan(step, (np.zeros(4), np.eye(4)), readings)
    return means, log_densities.sum()


@np.jit
def likeliest_noise(readings):
    """Gradient ascent in the logarithm of the noise, through the whole filter."""
    slope = np.grad(lambda log_noise: kalman_filter(readings, np.exp(log_noise))[1] / readings.size)
    return np.exp(np.fori_loop(0, 40, lambda _, x: x + 0.4 * slope(x), 0.0))


def simulate(key, steps, noise):
    pushes, errors = np.random.split(key)
    kicks = np.random.normal(pushes, (steps, 4)) * np.sqrt(np.diag(DRIFT))
    _, states = np.scan(lambda x, kick: (MOTION @ x + kick,) * 2, np.zeros(4), kicks)
    return states, states @ SENSOR.T + noise * np.random.normal(errors, (steps, 2))


def main(steps=2000):
    states, readings = simulate(np.random.key(0), steps, noise=0.5)
    noise = likeliest_noise(readings)
    means, _ = kalman_filter(readings, noise)
    raw, filtered = (np.sqrt(np.mean((x[:, :2] - states[:, :2]) ** 2)) for x in (readings, means))
    print(f"sensor noise {noise:.3f} (truly 0.5)")
    print(f"position error {raw:.3f} in the readings, {filtered:.3f} after filtering")
    return noise, raw, filtered


if __name__ == "__main__":
    main()
