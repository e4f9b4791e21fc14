import demo
import numpy as np
import pytest


@pytest.mark.parametrize("batch", [1, 37])
def test_the_model_matches_numpy(batch):
    x = np.random.default_rng(batch).standard_normal((batch, demo.FEATURES), np.float32)
    np.testing.assert_allclose(demo.classify(x), demo.classify_in_numpy(x), atol=1e-5)


def test_it_shows_kernels_and_speed_from_one_compile(capsys):
    assert demo.main() == 0
    shown = capsys.readouterr().out
    assert all(kernel in shown for kernel in demo.classify.compile().kernels)
    assert shown.count(" us ") == 2 * len(demo.BATCHES)
    assert "Compiles: 1" in shown
