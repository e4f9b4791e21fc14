import pytest
import torch


@pytest.fixture
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def tracing_rnns():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
