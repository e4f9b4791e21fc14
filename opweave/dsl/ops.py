"""The ops: MAX's graph ops under their names, and further ones under PyTorch's."""

from opweave.devices import DeviceRef
from opweave.dialect.core.definition import assert_same_device
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops import (
    ConvInputLayout, FilterLayout, InterpolationMode, Normalization, QuantizationEncoding, abs,
    acos, acosh, adaptive_avg_pool, adaptive_avg_pool2d, adaptive_max_pool, adaptive_max_pool2d,
    add, add_relative_positions, addcdiv, addcmul, addmm, alibi_slopes, all, allgather, allreduce,
    angle, any, arange, argmax, argmin, argsort, as_interleaved_complex, asin, asinh, atan, atan2,
    atanh, attention, avg_pool, avg_pool2d, band_part, batch_norm, bitcast, bitwise_and,
    bitwise_left_shift, bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, bmm,
    broadcast_to, buffer_create, buffer_load, buffer_store, buffer_store_slice, call, cast, cat,
    causal_conv1d, cbrt, ceil, celu, check, cholesky, chunk, circular_pad, clamp, clip, complex,
    concat, concatenate_heads, cond, conj, constant, constant_external, conv1d, conv2d,
    conv2d_transpose, conv3d, conv_transpose, conv_transpose2d, copysign, cos, cosh, cross_entropy,
    cumprod, cumsum, dequantize, det, digamma, distributed_broadcast, div, dropout, eigh, einsum,
    elu, embedding, empty_like, eq, equal, erf, erfc, erfinv, exp, exp2, expand, expm1, fft,
    flatten, flip, floor, floor_divide, fmod, fold, fold_in, frac, full, full_like,
    gated_linear_attention, gather, gather_nd, ge, geglu, gelu, gelu_backward, glu, greater,
    greater_equal, grid_sample, group_norm, gt, hann_window, hardsigmoid, hardswish, hardtanh,
    hypot, i0, i1, ifft, im2col, imag, index_copy, index_fill, interpolate, inv, irfft, is_inf,
    is_nan, isclose, isfinite, isinf, isnan, l1_loss, layer_norm, layer_norm_backward, ldexp, le,
    leaky_relu, lerp, lgamma, linear, log, log1p, log2, log10, log_softmax, logical_and,
    logical_not, logical_or, logical_xor, logsigmoid, logsoftmax, lstsq, lt, lu, masked_scatter,
    masked_softmax, matmul, max, max_pool, max_pool2d, max_pool_with_indices, maximum, mean, min,
    minimum, mish, mm, mod, mse_loss, mul, ne, neg, negate, nonzero, not_equal, ones, ones_like,
    outer, pad, permute, pinv, polygamma, pow, prelu, print, prod, qmatmul, qr, rand, random_bits,
    random_int, random_normal, random_uniform, range, real, rebind, reciprocal, reducescatter,
    reflection_pad, relative_positions, relu, relu6, remainder, repeat_interleave, replication_pad,
    reshape, resize, rfft, rms_norm, rms_norm_backward, roll, rope, rope_frequencies, rotate_pairs,
    round, routed_matmul, rsqrt, rwkv6, rwkv7, scaled_dot_product_attention, scan, scatter,
    scatter_add, scatter_nd, scatter_reduce, sectioned_angles, selective_scan, selu,
    shape_to_tensor, shard_and_stack, sigmoid, sign, silu, silu_backward, sin, sinh, slice,
    slice_scatter, slice_tensor, slogdet, softmax, softmax_backward, softplus, softsign, solve,
    solve_triangular, sort, split, split_qkv_heads, sqrt, square, squeeze, stack, std,
    stop_gradient, sub, sum, svd, take_along_axis, tan, tanh, tile, timestep_embedding, top_k, topk,
    transfer_to, transpose, tril, triu, trunc, unsqueeze, var, view, where, while_loop,
    window_partition, window_unpartition, xlogy, zeros, zeros_like,
)  # fmt: skip
from opweave.dialect.ops.indexing.patterns import repeat
from opweave.dialect.ops.pytorch.constructors import empty
from opweave.dsl.custom import custom, inplace_custom, max_over, min_over, sum_over
from opweave.dsl.max import random
from opweave.dsl.max.values import TensorValue, TensorValueLike


__all__ = [name for name in dir() if not name.startswith("_")]
