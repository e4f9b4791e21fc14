"""What `torch.compile` promises: promotion, strides, mutation, dynamic shapes and training."""

import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from opweave import dsl
from opweave.frontends.pytorch import UnsupportedError, reporting

pytestmark = pytest.mark.usefixtures("fresh")


def strict(model, **settings):
    options = {"fallback": False}
    return torch.compile(model, backend="opweave", fullgraph=True, options=options, **settings)


def test_promotion_follows_pytorch():
    def mix(i, h, b, d):
        return i + h, i / 2, b + b, b * 2.5, h * d, i.sum(), b.sum(), i.to(torch.uint8) - 3, i > 1.5

    args = torch.arange(4, dtype=torch.int32), torch.randn(4).bfloat16(), torch.randn(4) > 0
    args += (torch.tensor(2.0, dtype=torch.float64),)
    assert_close(strict(mix)(*args), mix(*args))


def test_results_have_eager_strides_and_views_stay_views():
    def mix(image, row):
        doubled = image * 2
        return (
            doubled,
            doubled[:, 1],
            image.transpose(0, 1),
            row.expand(3, 4) + 1,
            image[..., ::2].sin(),
        )

    args = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(8)[::2]
    found = strict(mix)(*args)
    assert_close(found, mix(*args), check_stride=True)
    assert found[1].untyped_storage().data_ptr() == found[0].data_ptr()
    assert found[2].data_ptr() == args[0].data_ptr()


def test_tensors_cross_without_a_copy(monkeypatch):
    seen, call = [], dsl.Executable.__call__

    def spy(executable, *args):
        results = call(executable, *args)
        seen.extend(np.asarray(x).ctypes.data for x in (*args, *results))
        return results

    monkeypatch.setattr(dsl.Executable, "__call__", spy)
    x, total = torch.randn(4, 6).t(), torch.zeros(6, 4, dtype=torch.bfloat16)
    y = strict(lambda x, total: (total.add_(1), x.exp())[1])(x, total)
    assert sorted(seen) == sorted(t.data_ptr() for t in (x, total, y))


def test_inputs_are_updated_whatever_their_strides():
    def update(a, b, c):
        before = a + b
        a.relu_()
        b[1:].mul_(2)
        c.add_(a)
        return before, a

    def made():
        torch.manual_seed(0)
        return torch.randn(3, 4), torch.randn(4, 3).t(), torch.randn(3, 8)[:, ::2]

    args, expected = made(), made()
    found = strict(update)(*args)
    assert_close((found, args), (update(*expected), expected))
    assert found[1] is args[0]
    assert args[0]._version


def test_an_index_out_of_range_names_the_line_of_the_model():
    def look_up(ids, table):
        return functional.embedding(ids, table)

    for bad in (5, -1):
        with pytest.raises(IndexError, match=r"functional\.embedding\(ids, table\)"):
            strict(look_up)(torch.tensor([0, bad]), torch.randn(5, 3))


def test_one_compile_serves_every_size():
    def mix(x, y, n):
        joined = torch.cat([x, y[1:]]).flatten()
        return joined[::2] * n / x.shape[0] ** 0.5, x.t() @ x, joined[-3:].sum(), y.shape[0] * 2

    compiled = strict(mix, dynamic=True)
    with reporting() as report:
        for rows, others, columns, n in ((4, 7, 6, 3), (9, 5, 8, -2), (3, 12, 10, 11)):
            args = torch.randn(rows, columns), torch.randn(others, columns), n
            assert_close(compiled(*args), mix(*args))
    assert len(report.regions) == 1


def test_python_floats_are_arguments():
    def mix(x, a):
        return x * (1 / a) + a * a / x.shape[0]

    compiled, x = strict(mix, dynamic=True), torch.randn(3)
    with reporting() as report:
        for a in (0.5, -1.7):
            assert_close(compiled(x, a), mix(x, a))
    assert len(report.regions) == 1


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_sizes_may_come_from_data():
    def mix(x, count):
        n = count.item()
        torch._check(n >= 0)
        return x[x > 0] * 2, x.new_ones(n) * n, torch.nonzero(x > 1)

    compiled = strict(mix)
    for count in (3, 0):
        args = torch.randn(4, 5), torch.tensor(count)
        assert_close(compiled(*args), mix(*args))


def test_cond_runs_the_branch_that_the_data_picks():
    compiled = strict(lambda x: torch.cond(x.sum() > 0, torch.sin, lambda x: x * 3, (x,)))
    x = torch.rand(5)
    assert_close((compiled(x), compiled(-x)), (x.sin(), -x * 3))


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, groups=2),
        nn.BatchNorm2d(8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )


def test_training_matches_eager_and_evaluation_sees_its_results():
    models = [small_network(), small_network()]
    models[1].load_state_dict(models[0].state_dict())
    x, labels, losses = torch.randn(4, 3, 10, 10), torch.tensor([0, 3, 1, 1]), []
    for model, run in zip(models, (models[0], strict(models[1])), strict=True):
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model.train()
            functional.cross_entropy(run(x), labels).backward()
            optimizer.step()
            model.eval()
            with torch.no_grad():
                losses.append(run(x))
    assert_close(losses[2:], losses[:2], rtol=1e-4, atol=1e-5)
    assert_close(models[1].state_dict(), models[0].state_dict(), rtol=1e-4, atol=1e-5)


def test_an_optimiser_step_compiles():
    results = []
    for compiles in (False, True):
        torch.manual_seed(0)
        layer = nn.Linear(3, 2)
        optimizer = torch.optim.AdamW(layer.parameters(), 0.1, foreach=True)
        settings = {"backend": "opweave", "options": {"fallback": False}, "disable": not compiles}
        step = torch.compile(optimizer.step, **settings)
        with reporting() as report:
            for _ in range(3):
                layer(torch.randn(4, 3)).square().sum().backward()
                step()
        assert bool(report.regions) == compiles
        results.append(layer.state_dict())
    assert_close(*results)


def test_dropout_follows_the_seed_and_its_gradient_uses_the_same_mask():
    compiled, x = (
        strict(lambda x: functional.dropout(x, 0.25)),
        torch.ones(4000, requires_grad=True),
    )
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    first.sum().backward()
    torch.manual_seed(1)
    assert_close((compiled(x), x.grad), (first, first.detach()))
    assert not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.03


def test_a_checkpoint_keeps_its_dropout_mask():
    def block(x):
        return functional.dropout(x, 0.5) * x

    x = torch.ones(300, requires_grad=True)
    y = strict(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False))(x)
    y.sum().backward()
    assert_close(x.grad, 2 * y.detach())


def with_exponential(x):
    side = x.cos()
    return torch.linalg.matrix_exp(x @ x.t() / 4).relu() + side, torch.logcumsumexp(x, 0)


def test_an_unsupported_op_runs_in_pytorch_between_the_largest_regions(caplog, monkeypatch):
    monkeypatch.setattr("opweave.frontends.pytorch.reports._logged", set())
    with caplog.at_level(logging.WARNING), reporting() as report:
        for size in (3, 3):
            torch._dynamo.reset()
            x = torch.randn(size, size)
            assert_close(torch.compile(with_exponential, backend="opweave")(x), with_exponential(x))
    assert len(report.regions) == 2 * 2
    assert "fallback  aten.linalg_matrix_exp.default: it has no lowering" in str(report)
    assert caplog.text.count("aten.linalg_matrix_exp.default") == 1


def test_a_fallback_reads_an_input_before_it_is_updated():
    def mix(x):
        total = torch.linalg.matrix_exp(x.t()) + torch.linalg.matrix_exp(x + 1)
        x.mul_(2)
        return total

    x = torch.randn(3, 3)
    copy = x.clone()
    assert_close((torch.compile(mix, backend="opweave")(x), x), (mix(copy), copy))


def test_without_fallback_an_unsupported_op_is_an_error():
    with pytest.raises(UnsupportedError, match=r"(?s)aten\.linalg_matrix_exp.*linalg\.matrix_exp"):
        strict(with_exponential)(torch.randn(3, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fall_back": False}, "unknown option"),
        ({"fallback": "no"}, "True or False"),
        ({"freeze": 1}, "True or False"),
        ({"device": "tpu"}, "tpu"),
        ({"device": 0}, "a name such as"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="opweave", options=options)(torch.ones(2))


def test_attention_takes_a_length_that_a_convolution_computed():
    def mix(signal, filters):
        x = functional.conv1d(signal, filters, stride=2).mT[:, None].contiguous()
        return functional.scaled_dot_product_attention(x, x, x)

    compiled, filters = strict(mix, dynamic=True), torch.randn(4, 3, 6)
    for length in (41, 17):
        signal = torch.randn(2, 3, length)
        assert_close(compiled(signal, filters), mix(signal, filters), rtol=1e-4, atol=1e-4)
