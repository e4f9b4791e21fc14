"""How often varying shapes compile, and that a graph which serves many gives the right values."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from opweave.frontends.pytorch import reporting

pytestmark = pytest.mark.usefixtures("fresh", "no_grad")


@pytest.fixture(autouse=True)
def settings_are_restored():
    yield
    assert not torch.fx.experimental._config.backed_size_oblivious


def compiles(function, calls):
    compiled = torch.compile(function, backend="opweave", fullgraph=True)
    with reporting() as report:
        for args in calls:
            assert_close(compiled(*args), function(*args))
    return len(report.graphs)


def tokens(*shapes):
    return [[torch.randint(9, shape)] for shape in shapes]


@pytest.mark.parametrize("second", [(1, 7), (3, 5)])
def test_the_second_compile_serves_every_batch_and_length(second):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3), nn.Softmax(1))
    assert compiles(model, tokens((1, 5), second, (4, 7), (1, 2), (6, 6), (2, 1))) == 2


def test_the_sides_of_an_image_stay_static_and_a_batch_of_one_is_served():
    calls = [[torch.randn(batch, 2, 5, side)] for batch, side in [(4, 6), (3, 6), (1, 6), (3, 7)]]
    assert compiles(torch.sin, calls[:3]) == 2
    assert compiles(torch.sin, calls) == 1


@pytest.mark.parametrize("function", [lambda x: (x + 1).squeeze(), lambda x: (x + 1).squeeze(0)])
def test_a_size_of_one_still_changes_a_rank(function):
    compiles(function, tokens((2, 5), (3, 7), (1, 4), (3, 1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.arange(3)[:, None],
        lambda x: torch.ones(3, x.shape[1]).copy_(x),
        lambda x: torch.ones(3, x.shape[1]).masked_fill(x > 4, 0),
        lambda x: x.new_ones(5, x.shape[1]).index_put((torch.arange(3),), x),
    ],
)
def test_a_batch_of_one_is_still_broadcast(function):
    compiles(function, tokens((1, 5), (1, 7), (3, 4), (1, 2)))


def test_an_empty_batch_gets_its_own_graph():
    assert compiles(lambda x: x.sum(0) * 2, tokens((2, 5), (3, 7), (0, 4))) == 3


def test_a_decoding_step_of_fixed_sizes_stays_static():
    assert compiles(lambda x: x * 2, tokens((1, 5), (1, 1), (1, 1), (2, 1), (3, 1))) == 3
