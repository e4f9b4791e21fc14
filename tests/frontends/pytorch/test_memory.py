"""Arguments that are more than their elements: strides, offsets, overlaps, bits and tangents."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from opweave.frontends.pytorch import UnsupportedError, reporting


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()


def compiled(function, fallback=True, **settings):
    return torch.compile(function, backend="opweave", options={"fallback": fallback}, **settings)


def ramp(*shape):
    return torch.arange(1.0, 1 + np.prod(shape)).reshape(shape)


def like_eager(function, *takers, **settings):
    """Each taker makes the arguments of one call from a vector, which is compared afterwards."""
    ours = compiled(function, **settings)
    for take in takers:
        found, expected = (
            (run(*tree_leaves(take(base))), base)
            for run, base in ((ours, ramp(12)), (function, ramp(12)))
        )
        assert_close(found, expected)


SLICES = [lambda x: x[:6], lambda x: x[6:], lambda x: x[3:9], lambda x: x[:6].clone()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_reads_the_storage_of_an_argument(dynamic):
    def windows(x):
        absolute, relative = x.as_strided((4,), (1,), 1), x[1:].as_strided((2, 2), (1, 2))
        return absolute, absolute * 2, relative * 2, torch.as_strided_copy(x.expand(2, 6), [3], [2])

    like_eager(windows, *SLICES, fallback=False, dynamic=dynamic)
    like_eager(lambda x: x.as_strided((9,), (1,)) * 2, SLICES[0], SLICES[2], fallback=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1).as_strided((4,), (1,), 1) * 1,
        lambda x: x.as_strided((3,), (2,), 1).mul_(2) + 0,
        lambda x: x.as_strided_scatter(-torch.ones(2), (2,), (1,), 4),
        lambda x: (x * 2)[2:].slice_scatter(-x[:2], 0, 0, 2).as_strided((4,), (1,), 1) * 1,
        lambda x: (x * 2).view(torch.int16).as_strided((4,), (1,), 1) * 1,
        lambda x: torch.cond(x[0] > 0, lambda x: x.as_strided([6], [1], 0) * 1, torch.sin, (x,)),
    ],
)
def test_storage_is_addressed_as_in_eager_mode(function):
    like_eager(function, *SLICES)


def test_a_view_of_an_updated_slice_keeps_its_place():
    like_eager(lambda x: x.add_(1)[1 : len(x) - 1], *SLICES[1:], dynamic=True)


def test_the_gradient_of_as_strided_follows_the_offset():
    def window(x):
        return x.as_strided((3,), (1,), 2) ** 2

    base, ours = ramp(12).requires_grad_(), compiled(window)
    for part in (base[:6], base[2:8]):
        assert_close(*(torch.autograd.grad(run(part).sum(), base) for run in (ours, window)))


def image():
    return ramp(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_of_permuted_operands_have_eager_strides(mode):
    def mix(x):
        masked = (x * 2).masked_fill_(x > 9, 0)
        results = x.roll(1, 0), functional.channel_shuffle(x, 2), masked, x.mT.logaddexp(x[0].mT)
        results += (torch.add(x, 1, out=torch.zeros(x.shape)),)
        return results, [y.as_strided((7,), (3,)) * 1 for y in results], x.roll(1, 1).sin()

    with mode():
        assert_close(compiled(mix, fallback=False)(image()), mix(image()), check_stride=True)


def test_questions_about_strides_get_eager_answers():
    def ask(x):
        y = x.roll(1, 0)
        return y.as_strided(y.shape, y.stride()) * 1, y.stride(), y.is_contiguous()

    with pytest.raises(Exception, match="asks for strides"):
        compiled(ask, fallback=False)(image())
    assert_close(compiled(ask)(image()), ask(image()))


def test_the_stride_of_a_convolution_is_no_such_question():
    layer = torch.nn.Conv2d(image().shape[1], 2, 1)
    found = compiled(lambda x: layer(x.roll(1, 0)), fallback=False)(image())
    assert_close(found, layer(image().roll(1, 0)))


def update(a, b):
    a.add_(1)
    return a * b


SEPARATE = [lambda x: (x[:4], x[4:8].clone()), lambda x: (x[4:8], x[:4]), lambda x: (x[:4], x[8:])]
OVERLAPPING = [
    lambda x: (x[:4], x[1:5]),
    lambda x: (x[3:7], x[2:6]),
    lambda x: (x[:4], x[:4]),
    lambda x: (torch.from_numpy(x.numpy()[:4]), torch.from_numpy(x.numpy()[1:5])),
    lambda x: (x[:4], x[:4].view(torch.int32)),
    lambda x: (x[:4], torch.nn.Parameter(x[2:6], requires_grad=False)),
]


@pytest.mark.parametrize("takers", [SEPARATE + OVERLAPPING, OVERLAPPING + SEPARATE])
def test_overlapping_arguments_give_eager_values(takers):
    like_eager(update, *takers, lambda x: [x[:4]] * 2)


def test_a_window_may_reach_into_an_updated_argument():
    like_eager(lambda a, b: b.neg_() * a.as_strided((8,), (1,))[4:], lambda x: (x[:4], x[4:8]))


def test_without_fallback_only_a_true_overlap_is_refused_and_nothing_is_written():
    like_eager(update, *SEPARATE, lambda x: (x[::2], x[1::2]), fallback=False)
    base = ramp(12)
    for take in OVERLAPPING[:4]:
        with pytest.raises(UnsupportedError, match="writes a, which overlaps b"):
            compiled(update, fallback=False)(*take(base))
    assert_close(base, ramp(12))


def test_an_argument_that_overlaps_itself_is_updated_as_in_eager_mode():
    with reporting() as report:
        like_eager(lambda x: (x[0].add_(1), x * 1)[1], lambda x: x.unfold(0, 4, 2))
    assert "x, whose elements overlap" in report.fallbacks[0].reason


def test_the_negative_and_conjugate_bits_are_honoured():
    takers = [lambda x: x, torch._neg_view, lambda x: torch._neg_view(x.view(torch.bfloat16))[1::2]]
    like_eager(lambda x: (x * 2, x.add_(1) * 1), *takers, fallback=False)
    pairs = [lambda x: x.view(torch.complex64), lambda x: x.view(torch.complex64).conj()]
    like_eager(lambda z: (z.imag * 2, z.add_(1j) * 1), *pairs, fallback=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cotangent_may_have_the_negative_bit(dtype):
    x, square = ramp(4).to(dtype).requires_grad_(), compiled(lambda x: x * x)
    for cotangent in (x.detach(), torch._neg_view(x.detach())):
        assert_close(torch.autograd.grad(square(x), x, cotangent)[0], 2 * x * cotangent)


def test_other_kinds_of_tensor_keep_their_meaning():
    class Adding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            function = torch.add if function is torch.mul else function
            return super().__torch_function__(function, types, args, kwargs)

    takers = [lambda x: x, lambda x: x.as_subclass(Adding), torch.Tensor.to_sparse]
    takers += [torch.Tensor.to_mkldnn, lambda x: torch._efficientzerotensor(x.shape)]
    like_eager(lambda x: torch.mul(x, 3).to_dense(), *takers)


def test_forward_mode_tangents_are_kept_or_refused():
    x, square = ramp(4), compiled(lambda x: x * x)
    square(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x + 1)
        assert_close(forward_ad.unpack_dual(square(dual)).tangent, 2 * x * (x + 1))
        made = compiled(lambda x: forward_ad.make_dual(x, x + 1) * 3)(x)
        assert_close(forward_ad.unpack_dual(made).tangent, 3 * (x + 1))
        try:
            tangent = compiled(lambda x: forward_ad.unpack_dual(x * x).tangent)(dual)
        except UnsupportedError as error:
            assert "takes for None" in str(error)
        else:  # Later releases of PyTorch trace it.
            assert_close(tangent, 2 * x * (x + 1))
