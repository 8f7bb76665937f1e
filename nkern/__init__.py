"""Fused neural-network kernels for the CPU, CUDA and WebGPU. The names in `__all__` are the public interface."""

from nkern.arrays.array import Array
from nkern.arrays.creation import empty, zeros
from nkern.arrays.transfer import asarray, device_of, to_numpy
from nkern.core.registry import devices, synchronize
from nkern.dispatch.graph import capture
from nkern.dispatch.profiler import profile
from nkern.errors import DeviceError, DTypeError, NkernError, ShapeError
from nkern.matrices import Int8Matrix, NF4Matrix
from nkern.ops.activation import (
    elu,
    elu_bwd,
    gelu,
    gelu_bwd,
    leaky_relu,
    leaky_relu_bwd,
    relu,
    relu_bwd,
    sigmoid,
    sigmoid_bwd,
    silu,
    silu_bwd,
    squared_relu,
    squared_relu_bwd,
    tanh,
    tanh_bwd,
)
from nkern.ops.elementwise import add, blend, mul
from nkern.ops.gate import (
    gelu_mul,
    gelu_mul_bwd,
    relu_mul,
    relu_mul_bwd,
    sigmoid_mul,
    sigmoid_mul_bwd,
    silu_mul,
    silu_mul_bwd,
)
from nkern.ops.matmul import linear, matmul
from nkern.ops.matrix_files import load_matrices, save_matrices
from nkern.ops.movement import copy, take
from nkern.ops.norm import (
    fused_add_layer_norm,
    fused_add_layer_norm_bwd,
    fused_add_rms_norm,
    fused_add_rms_norm_bwd,
    group_norm,
    group_norm_bwd,
    layer_norm,
    layer_norm_bwd,
    rms_norm,
    rms_norm_bwd,
    rms_norm_residual,
)
from nkern.ops.quantize import dequantize, quantize_int8, quantize_nf4
from nkern.ops.recurrence import channel_mix, time_mix_v4, time_mix_v5, time_mix_v6, time_mix_v7, token_shift
from nkern.ops.reduction import sum
from nkern.ops.sample import sample
from nkern.ops.softmax import softmax, softmax_bwd
from nkern.sequences import Sequences

__version__ = "0.1.0"

__all__ = [
    "Array",
    "DTypeError",
    "DeviceError",
    "Int8Matrix",
    "NF4Matrix",
    "NkernError",
    "Sequences",
    "ShapeError",
    "add",
    "asarray",
    "blend",
    "capture",
    "channel_mix",
    "copy",
    "dequantize",
    "device_of",
    "devices",
    "elu",
    "elu_bwd",
    "empty",
    "fused_add_layer_norm",
    "fused_add_layer_norm_bwd",
    "fused_add_rms_norm",
    "fused_add_rms_norm_bwd",
    "gelu",
    "gelu_bwd",
    "gelu_mul",
    "gelu_mul_bwd",
    "group_norm",
    "group_norm_bwd",
    "layer_norm",
    "layer_norm_bwd",
    "leaky_relu",
    "leaky_relu_bwd",
    "linear",
    "load_matrices",
    "matmul",
    "mul",
    "profile",
    "quantize_int8",
    "quantize_nf4",
    "relu",
    "relu_bwd",
    "relu_mul",
    "relu_mul_bwd",
    "rms_norm",
    "rms_norm_bwd",
    "rms_norm_residual",
    "sample",
    "save_matrices",
    "sigmoid",
    "sigmoid_bwd",
    "sigmoid_mul",
    "sigmoid_mul_bwd",
    "silu",
    "silu_bwd",
    "silu_mul",
    "silu_mul_bwd",
    "softmax",
    "softmax_bwd",
    "squared_relu",
    "squared_relu_bwd",
    "sum",
    "synchronize",
    "take",
    "tanh",
    "tanh_bwd",
    "time_mix_v4",
    "time_mix_v5",
    "time_mix_v6",
    "time_mix_v7",
    "to_numpy",
    "token_shift",
    "zeros",
]
