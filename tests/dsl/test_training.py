"""Random numbers, cross-entropy, optimisers, and the examples that train with them."""

import dataclasses
import math
import os
import subprocess
import sys

import char_gpt
import fit_ode
import ml_dtypes
import numpy as np
import optree
import pytest
import torch
import train_gpt
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops, optim
from opweave.runtime.plan import Copy

BF16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def distance_from(cdf, samples):
    """Kolmogorov's statistic, which stays below 1.95 in 999 of 1000 true samples."""
    ordered = np.sort(np.asarray(samples, np.float64).ravel())
    even = (np.arange(ordered.size) + 0.5) / ordered.size
    return np.abs(cdf(ordered) - even).max() * math.sqrt(ordered.size)


def test_the_hash_gives_random123s_known_answers_for_threefry2x32_20():
    fold_in = dsl.graph(lambda key, counter: ops.cast(ops.fold_in(key, counter), DType.uint64))
    for key, counter, answer in [
        (0, 0, 0x6B200159_99BA4EFE),
        (2**64 - 1, 2**64 - 1, 0x1CB996FC_BB002BE7),
        (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
    ]:
        assert fold_in(np.array(key, np.uint64), np.array(counter, np.uint64)).item() == answer


def test_bits_are_the_hash_of_the_row_major_position():
    @dsl.graph
    def draw(key):
        hashes = ops.cast(ops.fold_in(key, ops.range(0, 15)), DType.uint64)
        return hashes, ops.random_bits(key, [3, 5], DType.uint64), ops.random_bits(key, [5, 3])

    hashes, wide, narrow = (np.asarray(x).ravel() for x in draw(-7))
    assert_array_equal(wide, hashes)
    assert_array_equal(narrow, (hashes ^ (hashes >> 32)).astype(np.uint32))


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64])
def test_floats_have_their_distributions(dtype):
    @dsl.graph
    def draw(key):
        first, second = ops.fold_in(key, 0), ops.fold_in(key, 1)
        return ops.random_uniform(first, [50_000], dtype), ops.random_normal(
            second, [50_000], dtype
        )

    uniform, gaussian = draw(3)
    assert uniform.dtype == gaussian.dtype == dtype.to_numpy()
    assert distance_from(lambda x: x, uniform) < 1.95
    assert distance_from(lambda x: torch.special.ndtr(torch.tensor(x)).numpy(), gaussian) < 1.95
    assert abs(np.corrcoef(uniform, gaussian)[0, 1]) < 0.02


def test_half_uniforms_stay_below_one():
    halves = DType.bfloat16, DType.float16
    for x in dsl.graph(lambda key: [ops.random_uniform(key, [20_000], d) for d in halves])(0):
        assert np.min(x) == 0 and 0.99 < np.max(x) < 1


def test_new_keys_and_symbolic_sizes_share_one_compile():
    draw = dsl.graph(lambda x, key: ops.random_uniform(key, x.shape), inputs=["f32[a, b]", None])
    flat = np.asarray(draw(normal(1, 35), 1)).ravel()
    assert_array_equal(np.ravel(draw(normal(5, 7), 1)), flat)
    assert draw(normal(0, 3), 1).shape == (0, 3)
    assert not np.any(draw(normal(1, 35), 2) == flat)
    assert draw.cache_info().misses == 1


def test_bits_do_not_depend_on_threads_or_fusion():
    program = (
        "from opweave import dsl; import sys; "
        "x = dsl.graph(lambda key: dsl.ops.random_uniform(key, [700, 300]))(5); "
        "sys.stdout.buffer.write(x.to_numpy().tobytes())"
    )
    threads = os.environ | {"OPWEAVE_NUM_THREADS": "5"}
    alone = subprocess.check_output([sys.executable, "-c", program], env=threads)
    fused = dsl.graph(lambda key: -ops.random_uniform(key, [700, 300]).T)(5)
    assert (-fused).T.tobytes() == alone


def test_vmap_over_keys_equals_a_draw_for_each():
    draw = dsl.graph(lambda key: ops.random_uniform(key, [4]))
    assert_array_equal(dsl.vmap(draw)(np.arange(3)), [draw(key) for key in range(3)])


def test_random_int_covers_its_range_evenly():
    draw = dsl.graph(lambda key, high: ops.random_int(key, [10_000], -2, high))
    values, counts = np.unique(draw(0, 3), return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1, 2]
    assert_allclose(counts, 2000, atol=150)
    with pytest.raises(ValueError, match="low must be less than high"):
        draw(0, -2)


def test_dropout_and_its_gradient_share_a_mask():
    @dsl.graph
    def run(x, key):
        y, pull = dsl.vjp(lambda x: ops.dropout(x, key, 0.25), x)
        return y, pull(x)[0], ops.dropout(x, key, 0), ops.dropout(x, key, 1)

    y, pulled, all_kept, none_kept = run(x := normal(100, 200), 9)
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.01)
    assert_allclose(y, np.where(y == 0, 0, x / 0.75), rtol=1e-6)
    assert_array_equal(pulled, y)
    assert_array_equal(all_kept, x)
    assert not np.any(none_kept)


TARGETS = np.array([[1, 6, -100], [0, 3, 3]])


def torch_cross_entropy(logits, targets, **options):
    return torch.nn.functional.cross_entropy(
        logits.movedim(-1, 1), torch.tensor(targets), **options
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum", "label_smoothing": 0.1},
        {"reduction": "none"},
        {"ignore_index": 3, "label_smoothing": 0.3},
    ],
    ids=str,
)
def test_cross_entropy_and_its_derivatives_match_pytorch(options):
    targets = np.abs(TARGETS) % 7 if "ignore_index" in options else TARGETS
    x, direction = normal(2, 3, 7), normal(2, 3, 7, seed=1)

    @dsl.graph
    def run(x, targets, direction):
        def squared(x):
            return (ops.cross_entropy(x, targets, **options) ** 2).sum(None).reshape([])

        first, second = dsl.jvp(dsl.grad(squared), [x], [direction])
        return ops.cross_entropy(x, targets, **options), first, second

    loss = torch_cross_entropy(logits := torch.tensor(x, requires_grad=True), targets, **options)
    (first,) = torch.autograd.grad((loss**2).sum(), logits, create_graph=True)
    (second,) = torch.autograd.grad(first, logits, torch.tensor(direction))
    for found, wanted in zip(run(x, targets, direction), [loss, first, second], strict=True):
        assert found.shape == wanted.shape
        assert_allclose(found, wanted.detach(), rtol=1e-4, atol=1e-5)


def test_cross_entropy_edge_cases_on_symbolic_shapes():
    run = dsl.graph(dsl.value_and_grad(ops.cross_entropy), inputs=["f32[n, c]", "i32[n]"])
    masked = np.float32([[1000, -np.inf, 1000], [np.nan, 0, 0]])
    loss, slope = run(masked, np.int32([0, -100]))
    assert loss.item() == pytest.approx(math.log(2))
    assert_array_equal(slope, [[-0.5, 0, 0.5], [0, 0, 0]])
    for rows in (0, 2):  # Nothing is counted.
        loss, slope = run(normal(rows, 3), np.full(rows, -100, np.int32))
        assert np.isnan(loss) and not np.any(slope)
    assert run(normal(1, 1), np.int32([0]))[0] == 0


def test_cross_entropy_of_bf16_is_computed_in_f32():
    x, targets = normal(1000, 9).astype(BF16), (np.arange(1000) % 9).astype(np.uint8)
    loss = dsl.graph(lambda x, targets: ops.cross_entropy(x, targets))(x, targets)
    wanted = torch_cross_entropy(torch.tensor(x.astype(np.float32)), targets)
    assert np.asarray(loss) == wanted.numpy().astype(BF16)


def test_a_target_out_of_range_raises_even_if_only_the_gradient_is_used():
    gradient = dsl.grad(lambda x, targets: ops.cross_entropy(x, targets))
    for target in (-1, 3):
        with pytest.raises(IndexError, match=r"out of range for 3 classes\n.*test_training"):
            gradient(normal(2, 3), np.array([0, target]))


def test_the_cross_entropy_gradient_is_one_kernel_after_the_check():
    gradient = dsl.grad(lambda x, targets: ops.cross_entropy(x, targets, reduction="sum"))
    text = gradient.mlir(normal(2, 3, 7), TARGETS, stage="fused")
    assert text.count('"ow.fusion"') == 2 and "ow.put" not in text


def model_params():
    return {"layer": [normal(5, 3), normal(3, seed=1)], "scale": normal(seed=2)}


def model_loss(params, x):
    weight, bias = params["layer"]
    return ((x @ weight + bias) * params["scale"] - 1) ** 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "dampening": 0.2}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.0, 0.9), "eps": 1e-2, "weight_decay": 0.3}),
    ],
    ids=str,
)
def test_a_step_is_one_call_in_place_and_matches_pytorch(name, options):
    optimizer, params = getattr(optim, name)(**options), optim.buffers(model_params())
    state, x = optimizer.init(params), normal(4, 5, seed=3)

    @dsl.graph
    def step(params, state, x, lr):
        grads = dsl.grad(lambda p: model_loss(p, x).sum(None).reshape([]))(optim.load(params))
        grads, norm = optim.clip_grad_norm(grads, 8.0)
        optimizer.step(params, grads, state, lr)
        return norm

    twin = optree.tree_map(lambda p: torch.tensor(p, requires_grad=True), model_params())
    leaves = optree.tree_leaves(twin)
    reference = getattr(torch.optim, name)(leaves, **options)
    for i in range(10):
        lr = reference.param_groups[0]["lr"] = 0.03 / (1 + i)
        reference.zero_grad()
        model_loss(twin, torch.tensor(x)).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(leaves, 8.0)
        reference.step()
        assert_allclose(step(params, state, x, lr), norm, rtol=1e-4)
    for found, wanted in zip(optree.tree_leaves(params), leaves, strict=True):
        assert_allclose(found, wanted.detach(), rtol=1e-5, atol=1e-6)
    assert step.cache_info()[:2] == (9, 1)
    assert not any(isinstance(s, Copy) for s in step.compile(params, state, x, 0.1)._plan.steps)


def test_update_on_arrays_equals_step_on_buffers():
    optimizer = optim.AdamW(lr=0.1)
    arrays, grads = (normal(4), normal(2).astype(BF16)), (normal(4, seed=1), normal(2, seed=2))
    params = optim.buffers(arrays)
    optimizer.step(params, grads, state := optimizer.init(params))
    results = optimizer.update(arrays, grads, optimizer.init(arrays))
    optree.tree_map(assert_array_equal, results, (params, state))
    assert_allclose(params[0], arrays[0] * 0.999 - 0.1 * np.sign(grads[0]), rtol=1e-5)
    assert (params[1].dtype, state["exp_avg"][1].dtype) == (BF16, np.float32)


def test_clipping_leaves_small_gradients_alone():
    grads = {"a": np.float32([3]), "b": np.float16([[400]]), "empty": normal(0)}
    clipped, norm = optim.clip_grad_norm(grads, 500)
    optree.tree_map(assert_array_equal, clipped, grads)
    assert norm.item() == pytest.approx(math.hypot(3, 400))  # Its square overflows f16.


def test_bf16_compute_gives_f32_gradients():
    def loss(params, dtype):
        params, x = optim.cast_floats((params, normal(4, 5)), dtype)
        return ops.cast(model_loss(params, x), DType.float32).sum(None).reshape([])

    both = dsl.graph(lambda p: [dsl.grad(loss)(p, d) for d in (DType.bfloat16, DType.float32)])
    rough, exact = (grads["layer"][0] for grads in both(model_params()))
    assert rough.dtype == np.float32 and np.any(rough != exact)
    assert_allclose(rough, exact, atol=0.03 * np.abs(exact).max())


SGD = optim.SGD()
MISTAKES = {
    "the key must hold integers": lambda x: ops.random_uniform(1.5, [2]),
    "the key must have rank 0": lambda x: ops.dropout(x, np.array([1, 2])),
    "the result must hold floats": lambda x: ops.random_normal(1, [2], DType.int32),
    "p is a probability": lambda x: ops.dropout(x, 0, 1.5),
    "low must be less than high": lambda x: ops.random_int(0, [2], 3, 3),
    "the target must hold integers": lambda x: ops.cross_entropy(x, x[:, 0]),
    "Classes lie on the last axis": lambda x: ops.cross_entropy(x, np.arange(3)),
    "reduction must be one of": lambda x: ops.cross_entropy(x, np.arange(2), reduction="max"),
    "each of betas": lambda x: optim.AdamW(betas=(0.9, 1.0)),
    "nesterov needs momentum": lambda x: optim.SGD(nesterov=True),
    "max_norm must be at least 0": lambda x: optim.clip_grad_norm(x, -1),
    r"params\['n'\] must hold floats": lambda x: SGD.init({"n": np.arange(2)}),
    r"params\[0\] is not a buffer": lambda x: SGD.step([x], [x], SGD.init([x])),
    "grads must be nested as params": lambda x: SGD.update([x], [x, x], SGD.init([x])),
    r"grads\[0\] is f32\[3\]": lambda x: SGD.update([x], [x[0]], SGD.init([x])),
    "the state of AdamW": lambda x: optim.AdamW().update(x, x, SGD.init(x)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_while_tracing(message):
    with pytest.raises((TypeError, ValueError), match=message):
        dsl.graph(MISTAKES[message]).mlir(normal(2, 3))


TEXT = "the quick brown fox jumps over the lazy dog. " * 20
TINY = {"layers": 1, "heads": 2, "width": 16, "context": 8, "batch": 4}


def test_the_gpt_follows_its_pytorch_twin():
    config = char_gpt.Config("".join(sorted(set(TEXT))), **TINY, lr=1e-2)
    run = char_gpt.Run(dataclasses.replace(config, dropout=0.0))
    assert train_gpt.difference_from_pytorch(run, config.encode(TEXT)) < 1e-3
    assert len(run.losses) == 50 and run.losses[-1] < 0.7 * run.losses[0]
    assert run.train_step.cache_info()[:2] == (49, 1)


def test_a_resumed_bf16_gpt_with_dropout_continues_exactly(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(TEXT)
    checkpoint = tmp_path / "checkpoint.safetensors"
    common = [str(text), f"--out={tmp_path}", "--sample=12", "--prompt=fox"]
    train_gpt.main([*common, *(f"--{k}={v}" for k, v in TINY.items()), "--bf16", "--steps=3"])
    train_gpt.main([*common, "--resume", "--steps=6"])
    sample = capsys.readouterr().out.splitlines()[-1]
    assert sample.startswith("fox") and len(sample) == 15
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")

    resumed = char_gpt.Run.load(checkpoint)
    straight = char_gpt.Run(resumed.config)
    assert resumed.losses == [straight.advance(resumed.config.encode(TEXT)) for _ in range(6)]
    optree.tree_map(assert_array_equal, resumed.tensors(), straight.tensors())

    with pytest.raises(SystemExit, match="continue it with --resume"):
        train_gpt.main(common)
    with pytest.raises(SystemExit, match="the checkpoint was made with 16"):
        train_gpt.main([*common, "--resume", "--width=32"])
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(SystemExit, match="is not a checkpoint"):
        train_gpt.main([*common, "--resume"])


@pytest.fixture(scope="module")
def observed():
    return fit_ode.observe(fit_ode.TRUE_RATES, 0.01, 0)


def test_the_solvers_gradient_matches_finite_differences(observed):
    run = dsl.value_and_grad(fit_ode.misfit, has_aux=True)
    at = np.log(fit_ode.FIRST_GUESS)
    (_, tries), gradient = run(at, observed)
    differences = [
        (run(at + d, observed)[0][0] - run(at - d, observed)[0][0]) / 2e-5 for d in 1e-5 * np.eye(4)
    ]
    assert_allclose(gradient, differences, rtol=1e-3)
    assert run(at + 1, observed)[0][1] > tries  # Faster dynamics take more trips.


def test_fitting_finds_the_rates(observed):
    assert_allclose(fit_ode.fit(observed, 400), fit_ode.TRUE_RATES, rtol=0.03)
