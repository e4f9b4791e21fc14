"""Runs ggml on the inputs of op-table cases, and stores both in tests/data/ggml.npz.

Needs the `test` extra and `pip install ggml-python==0.0.45`, which builds ggml 0.15.3 from source.
ggml lists a tensor's axes from the innermost, so its sizes here are NumPy's reversed.
"""

import ctypes
import functools
import sys
from pathlib import Path

import ggml
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "data" / "ggml.npz"
TYPES = {
    np.dtype(np.float32): ggml.GGML_TYPE_F32,
    np.dtype(np.float16): ggml.GGML_TYPE_F16,
    np.dtype(np.int32): ggml.GGML_TYPE_I32,
    np.dtype(np.int64): ggml.GGML_TYPE_I64,
}
DTYPES = {code: dtype for dtype, code in TYPES.items()}
NORMAL, NEOX, MROPE, VISION, IMROPE = 0, 2, 8, 24, 40
MAX, AVG = ggml.GGML_OP_POOL_MAX, ggml.GGML_OP_POOL_AVG


class Ggml:
    """`g.add(a, b)` is `ggml_add(context, a, b)`, with NumPy arrays copied into tensors."""

    def __init__(self):
        self.context = ggml.ggml_init(ggml.ggml_init_params(mem_size=2**28))

    def __getattr__(self, name):
        function = getattr(ggml, f"ggml_{name}")
        return lambda *args: function(self.context, *map(self.tensor, args))

    def tensor(self, x):
        if not isinstance(x, np.ndarray):
            return x
        x = np.ascontiguousarray(x)
        tensor = self.new_tensor(TYPES[x.dtype], x.ndim, sizes(*x.shape[::-1]))
        ctypes.memmove(ggml.ggml_get_data(tensor), x.ctypes.data, x.nbytes)
        return tensor

    def array(self, tensor):
        """The computed contents, with four axes."""
        if not ggml.ggml_is_contiguous(tensor):
            tensor = self.cont(tensor)
        graph = self.new_graph()
        ggml.ggml_build_forward_expand(graph, tensor)
        assert self.graph_compute_with_ctx(graph, 1) == ggml.GGML_STATUS_SUCCESS
        data = ctypes.string_at(ggml.ggml_get_data(tensor), ggml.ggml_nbytes(tensor))
        shape = [*tensor.contents.ne][::-1]
        return np.frombuffer(data, DTYPES[tensor.contents.type]).reshape(shape)


def sizes(*values, kind=ctypes.c_int64):
    return (kind * len(values))(*values)


g = Ggml()


def nchw(x):
    return np.moveaxis(x, -1, 1)


def nhwc(tensor):
    return np.moveaxis(g.array(tensor), 1, -1)


def fcrs(filter):
    return filter.transpose(3, 2, 0, 1)


def full(a, b):
    """ggml repeats only its second operand."""
    return np.broadcast_to(a, np.broadcast_shapes(a.shape, b.shape)), b


def unary(name):
    return lambda x: g.unary(x, getattr(ggml, f"GGML_UNARY_OP_{name}"))


def glu(name):
    kind = getattr(ggml, f"GGML_GLU_OP_{name}")
    return lambda x, y: (g.glu(x, kind, False), g.glu(x, kind, True), g.glu_split(x, y, kind))


def inverse_softplus(y):
    return np.log(np.expm1(y))


def outputs_and_state(tensor, like, state):
    y, last = np.split(g.array(tensor).ravel(), [like.size])
    return y.reshape(like.shape), last.reshape(state.shape)


def tokens(x):
    """ggml lays the sequences of a batch end to end."""
    return x.reshape(-1, *x.shape[2:])


def rows(state):
    return state.reshape(len(state), -1)


def ssm_scan(x, delta, a, b, c, state):
    ids = np.arange(len(x), dtype=np.int32)
    return outputs_and_state(g.ssm_scan(state, x, inverse_softplus(delta), a, b, c, ids), x, state)


def gated_linear_attn(q, k, v, gate, state):
    result = g.gated_linear_attn(*map(tokens, (k, v, q, gate)), rows(state), 0.3)
    return outputs_and_state(result, v, state)


def rwkv_wkv6(r, k, v, decay, bonus, state):
    result = g.rwkv_wkv6(*map(tokens, (k, v, r)), bonus, tokens(decay), rows(state))
    return outputs_and_state(result, v, state)


def rwkv_wkv7(*operands):
    """ggml's vector code has no tail, so zeros widen each head to 64."""
    extra = 64 - (width := operands[0].shape[-1])
    r, k, v, decay, a, b, state = (np.pad(x, [(0, 0)] * 3 + [(0, extra)]) for x in operands)
    state = np.pad(state, [(0, 0), (0, 0), (0, extra), (0, 0)])
    result = g.rwkv_wkv7(*map(tokens, (r, decay, k, v, a, b)), rows(state))
    y, last = outputs_and_state(result, v, state)
    return y[..., :width], last[..., :width, :width]


def im2col(x, kernel, *geometry):
    shaped = np.zeros((1, x.shape[1], *kernel), np.float32)
    return g.im2col(shaped, x, *geometry, len(kernel) == 2, ggml.GGML_TYPE_F32)


def soft_max(x, mask, sinks):
    result = g.soft_max_ext(x, mask, 0.3, 8.0)
    ggml.ggml_soft_max_add_sinks(result, g.tensor(sinks))
    return result


def flash_attn_ext(q, k, v, mask, sinks):
    result = g.flash_attn_ext(q, k, v, mask, 0.5, 8.0, 2.0)
    ggml.ggml_flash_attn_ext_add_sinks(result, g.tensor(sinks))
    return result


def opt_step_adamw(param, grad, mean, square):
    param, mean, square = map(g.tensor, (param, mean, square))
    ggml.ggml_set_param(param)
    settings = np.float32([0.1, 0.8, 0.9, 1e-3, 0.2, 1 / (1 - 0.8**3), 1 / (1 - 0.9**3)])
    return g.array(g.opt_step_adamw(param, grad, mean, square, settings)), mean, square


def pool_1d(x):
    return [g.array(g.pool_1d(x.mT, kind, 3, 2, 1)).mT for kind in (MAX, AVG)]


def pool_2d_back(kind):
    return lambda x, d: nhwc(g.pool_2d_back(nchw(d), nchw(x), kind, 3, 3, 2, 2, 1, 1))


def conv_transpose_2d(x, filter):
    images = [g.conv_transpose_2d_p0(fcrs(filter), image[None], 1) for image in nchw(x)]
    return np.concatenate([*map(nhwc, images)])


def upscale(x):
    nearest, bilinear, bicubic = range(3)
    align_corners, antialias = 1 << 8, 1 << 9
    return [
        nhwc(g.interpolate(nchw(x), width, height, 2, 1, mode))
        for height, width, mode in [
            (9, 11, nearest),
            (9, 4, bilinear),
            (9, 4, bilinear | align_corners),
            (3, 4, bilinear | antialias),
            (9, 4, bicubic),
        ]
    ]


def group_norm(x, weight, bias):
    normalized = nhwc(g.group_norm(nchw(x[:, None]), 2, 1e-5))
    return normalized[:, 0] * weight + bias


def rope_settings(base=1e4, factor=1, context=0, extrapolation=0.0):
    """The last arguments of ggml's rope functions."""
    return context, base, 1 / factor, extrapolation, 1.0, 32.0, 1.0


def rope_multi(mode, rotary_dim, *sections):
    counts = sizes(*sections, kind=ctypes.c_int)
    return lambda x, positions: g.rope_multi(
        x, positions.T.ravel(), None, rotary_dim, counts, mode, *rope_settings(100.0)
    )


# By case id: ggml's results for the case's inputs. None stands for one that ggml does not give.
CALLS = {
    "ggml.acc": lambda a, b: g.acc(a, b, 28, 140, 140, 4 * (7 + 3)),
    "add.broadcast": lambda a, b: g.add(*full(a, b)),
    "ggml.add_tiled": g.add,
    "add.rank0": g.add1,
    "sub.broadcast": lambda a, b: g.sub(*full(a, b)),
    "mul.broadcast": lambda a, b: g.mul(*full(a, b)),
    "div.broadcast": lambda a, b: g.div(*full(a, b)),
    "ggml.scale": lambda x: g.scale_bias(x, 0.3, 2.0),
    **{f"{name}.f32": getattr(g, name) for name in ("cos", "log", "sin", "sqrt")},
    "abs.f32": unary("ABS"),
    "sign.f32": unary("SGN"),
    "negate.f32": unary("NEG"),
    "ggml.step": unary("STEP"),
    "tanh.f32": unary("TANH"),
    "relu.f32": unary("RELU"),
    "sigmoid.f32": unary("SIGMOID"),
    "gelu.tanh": unary("GELU"),
    "gelu.quick": unary("GELU_QUICK"),
    "gelu.f32": unary("GELU_ERF"),
    "silu.f32": unary("SILU"),
    "exp.f32": unary("EXP"),
    "expm1.f32": unary("EXPM1"),
    "floor.f32": unary("FLOOR"),
    "ceil.f32": unary("CEIL"),
    "ggml.elu": unary("ELU"),
    "ggml.softplus": unary("SOFTPLUS"),
    "hardswish.kinks": unary("HARDSWISH"),
    "hardsigmoid.kinks": unary("HARDSIGMOID"),
    "square.f32": g.sqr,
    "clamp.kinks": lambda x: g.clamp(x, -2.0, 3.0),
    "leaky_relu.kink": lambda x: g.leaky_relu(x, 0.2, False),
    "ggml.round": unary("ROUND"),
    "trunc.f32": unary("TRUNC"),
    "ggml.xielu": lambda x: g.xielu(x, inverse_softplus(0.4), inverse_softplus(0.7), 0.5, -0.1),
    **{
        f"ggml.{name.lower()}": glu(name)
        for name in ("REGLU", "SWIGLU", "GEGLU", "GEGLU_ERF", "GEGLU_QUICK")
    },
    "ggml.swiglu_oai": lambda a, b: g.swiglu_oai(a, b, 1.702, 3.0),
    "range.f32": lambda: g.arange(-1.0, 3.75, 0.25),
    "ggml.sum": g.sum,
    "sum.default_axis": g.sum_rows,
    "mean.default_axis": g.mean,
    "argmax.default_axis": lambda x: g.array(g.argmax(x.reshape(15, 19))).reshape(3, 5),
    "sort.last_axis": lambda x: (None, g.argsort(x, ggml.GGML_SORT_ORDER_ASC)),
    "ggml.count_equal": g.count_equal,
    "ggml.copy": g.dup,
    "ggml.cont": lambda x: g.cont(g.transpose(x)),
    "cast.f32_f16": lambda x: g.cpy(x, np.zeros(x.shape, np.float16)),
    "transpose.matrix": g.transpose,
    "permute.cycle": lambda x: g.permute(x, 2, 0, 1, 3),
    "reshape.inferred_dim": lambda x: g.reshape_2d(x, 15, 19),
    "slice_tensor.ranges": lambda x: g.view_3d(x, 15, 5, 2, 4 * 19, 4 * 95, 4 * (95 + 2)),
    "concat.negative_axis": lambda *xs: functools.reduce(lambda a, b: g.concat(a, b, 0), xs),
    "tile.every_dim": lambda x: g.repeat(x, np.zeros((6, 57), np.float32)),
    "pad.first_dim_first": lambda x: g.pad_ext(x, 0, 5, 1, 2, 0, 0, 0, 0),
    "ggml.pad_reflect_1d": lambda x: g.pad_reflect_1d(x, 2, 5),
    "ggml.roll": lambda x: g.roll(x, 7, -1, 0, 0),
    "ggml.upscale": upscale,
    "ggml.set": lambda a, b: g.set(a, b, 28, 140, 140, 4 * (7 + 3)),
    "gather.repeated_rows": lambda x, at: g.get_rows(x, at.astype(np.int32)),
    "scatter_nd.rows": lambda x, updates, at: g.set_rows(x, updates, at[:, 0]),
    "ggml.diag": g.diag,
    "ggml.diag_mask_inf": lambda x: g.diag_mask_inf(x, 2),
    "ggml.diag_mask_zero": lambda x: g.diag_mask_zero(x, 2),
    "ggml.mul_mat": g.mul_mat,
    "ggml.out_prod": g.out_prod,
    "routed_matmul.top_two": lambda x, experts, ids: g.mul_mat_id(experts.mT, x, ids),
    "layer_norm.rank3": lambda x, gamma, beta: g.add(g.mul(g.norm(x, 1e-5), gamma), beta),
    "rms_norm.rank3": lambda x, weight: g.mul(g.rms_norm(x, 1e-6), weight),
    "group_norm.affine": group_norm,
    "ggml.l2_norm": lambda x: g.l2_norm(x, 1e-3),
    "softmax.default_axis": g.soft_max,
    "ggml.soft_max": soft_max,
    "ggml.flash_attn_ext": flash_attn_ext,
    "conv2d.stride_bias": lambda x, filter, bias: (
        nhwc(g.conv_2d_direct(fcrs(filter), nchw(x), 3, 2, 0, 0, 1, 1)) + bias
    ),
    "conv2d.depthwise": lambda x, filter: nhwc(
        g.conv_2d_dw_direct(fcrs(filter), nchw(x), 1, 1, 1, 1, 1, 1)
    ),
    "conv2d_transpose.default": conv_transpose_2d,
    "ggml.conv_transpose_1d": lambda x, w: g.array(g.conv_transpose_1d(w.T, x.mT, 2, 0, 1)).mT,
    "im2col.images": lambda x: im2col(x, (2, 3), 3, 2, 2, 1, 2, 1),
    "im2col.signals": lambda x: im2col(x, (3,), 2, 0, 1, 0, 1, 0),
    "ggml.pool_1d": pool_1d,
    "max_pool2d.stride_padding": lambda x: nhwc(g.pool_2d(nchw(x), MAX, 3, 3, 3, 2, 0, 1)),
    "avg_pool2d.stride_padding": lambda x: nhwc(g.pool_2d(nchw(x), AVG, 3, 3, 3, 2, 0, 1)),
    "causal_conv1d.with_state": lambda x, weight, state: (
        g.ssm_conv(np.concatenate([state, x], 1).mT, weight),
        None,
    ),
    "selective_scan.mamba1": ssm_scan,
    "selective_scan.mamba2": ssm_scan,
    "gated_linear_attention.with_state": gated_linear_attn,
    "rwkv6.with_state": rwkv_wkv6,
    "rwkv7.with_state": rwkv_wkv7,
    "window_partition.padded": lambda x: g.win_part(x, 3),
    "window_unpartition.cropped": lambda x: g.win_unpart(x, 7, 5, 3),
    "relative_positions.square_f16": lambda table: g.get_rel_pos(table, 5, 5),
    "add_relative_positions.grid": lambda scores, by_row, by_column: g.add_rel_pos(
        scores, by_column.reshape(2, 2, 3, 3), by_row.reshape(2, 2, 3, 3)
    ),
    "timestep_embedding.odd_width": lambda t: g.timestep_embedding(t, 19, 100),
    "ggml.rope_normal": lambda x, at: g.rope(x, at, 16, NORMAL),
    "ggml.rope_neox": lambda x, at: g.rope(x, at, 16, NEOX),
    "rope_frequencies.scaled_with_factors": lambda x, at, factors: g.rope_ext(
        x, at, factors, 24, NORMAL, *rope_settings(500.0, 4)
    ),
    "rope_frequencies.yarn": lambda x, at: g.rope_ext(
        x, at, None, 24, NEOX, *rope_settings(1e4, 4, 2048, 0.8)
    ),
    "sectioned_angles.consecutive": rope_multi(MROPE, 24, 2, 3, 1, 2),
    "sectioned_angles.interleaved": rope_multi(IMROPE, 24, 5, 2, 3, 2),
    "sectioned_angles.restarting": rope_multi(VISION, 12, 6, 6, 6, 6),
    "ggml.rope_back": lambda x, d, at: g.rope_ext_back(d, at, None, 16, NEOX, *rope_settings()),
    "ggml.cross_entropy_loss": g.cross_entropy_loss,
    "ggml.cross_entropy_loss_back": lambda x, d, labels: g.cross_entropy_loss_back(d, x, labels),
    "ggml.silu_back": lambda x, d: g.silu_back(d, x),
    "ggml.soft_max_back": lambda x, d: g.soft_max_ext_back(
        d, g.soft_max_ext(x, None, 0.3, 0.0), 0.3, 0.0
    ),
    "ggml.repeat_back": lambda x, d: g.repeat_back(d, x),
    "ggml.rms_norm_back": lambda x, d: g.rms_norm_back(d, x, 0.1),
    "ggml.get_rows_back": lambda x, d, at: g.get_rows_back(d, at, x),
    "ggml.im2col_back": lambda x, d: g.im2col_back(
        d, np.zeros((1, 3, 3, 3), np.float32), sizes(*x.shape[::-1]), 2, 2, 1, 1, 1, 1, True
    ),
    "ggml.pool_2d_back_max": pool_2d_back(MAX),
    "ggml.pool_2d_back_avg": pool_2d_back(AVG),
    "ggml.opt_step_adamw": opt_step_adamw,
}


def main():
    sys.path.insert(0, str(ROOT / "tests"))
    from table import CASES

    cases, stored = {case.id: case for case in CASES}, {}
    for name, call in CALLS.items():
        inputs = cases[name].samples()[0]
        results = call(*inputs)
        stored |= {f"{name}/in{i}": x for i, x in enumerate(inputs)}
        for i, y in enumerate(results if isinstance(results, tuple | list) else [results]):
            if y is not None:
                stored[f"{name}/out{i}"] = y if isinstance(y, np.ndarray) else g.array(y)
    np.savez_compressed(FIXTURES, **stored)


if __name__ == "__main__":
    main()
