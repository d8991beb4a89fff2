"""How far TFLite's integer kernels are from their layers on real numbers, in quantisation steps."""

from __future__ import annotations

import math

import numpy as np

from samebits import layers
from samebits.ir import DType, Graph, Node, constant
from samebits.ir.sizes import surely_equal
from samebits.layers.layer import data_of, quantization_of
from samebits.layers.linear import Product
from samebits.numerics.profiles import ONNX, Profile
from samebits.passes.approximations import approximated

_TABLE_ERROR = 2  # of the int16 softmax's exponential, in 2^-15. It stops at exp(-10), which is 1.5


def resize_error(op: layers.ImageResize, node: Node) -> float:
    """The error from the bilinear kernel's coarse coordinates and its rounding."""
    if op.mode != "bilinear":
        return 0
    (x,) = node.inputs
    drift = sum(_drift(n, size, op.align_corners) for n, size in zip(x.shape[1:3], op.size))
    if not drift and x.quantization == op.output:
        return 0
    error = min(drift, 1) * (x.dtype.max - x.dtype.min) + 0.5
    return error * quantization_of(x).scale / quantization_of(node.output).scale


def _drift(length: int, resized: int, align_corners: bool) -> float:
    """How many pixels the last output is off, when the stride is rounded to nine bits."""
    if not align_corners and any(surely_equal(length * 2**n, resized) for n in range(10)):
        return 0  # which needs no division, so a free size stays free
    stride = (length - align_corners) / max(resized - align_corners, 1)
    return abs(stride - round(stride * 512) / 512) * resized


def report_kernel_errors(graph: Graph, profile: Profile) -> None:
    """Record each layer whose kernel under `profile` can be more than a step from the real one."""
    for node in graph.nodes:
        if isinstance(op := node.op, layers.Layer) and op.output and node.inputs[0].quantization:
            if (steps := _error(op, node, profile)) > 1:
                description = f"TFLite's {op.output.dtype} {op.name} is coarser than the real one"
                approximated(node, description, steps)


def _error(op: layers.Layer, node: Node, profile: Profile) -> int:
    x, output = node.inputs[0], quantization_of(node.outputs[0])
    match op:
        case layers.ImageResize() if x.dtype is not DType.UINT8:  # that kernel uses floats
            return math.ceil(resize_error(op, node)) + 1
        case layers.Unary() if x.dtype.bits <= 16 and quantization_of(x).axis is None:
            return _measured(op, node, profile)
        case layers.Softmax() if x.dtype is DType.INT16:
            # Every term of the sum has the table's error, and so have the dividend and the inverse.
            return math.ceil(_TABLE_ERROR * (x.shape[op.axis] + 2) * 2.0**-15 / output.scale)
        case Product() if x.dtype is DType.INT16:
            return 2  # its multiplier has only 15 bits
    return 1


def _measured(op: layers.Unary, node: Node, profile: Profile) -> int:
    """The kernel's largest error, over every value of its operand."""
    q = quantization_of(node.inputs[0]).signed
    values = constant(np.arange(q.dtype.min, q.dtype.max + 1), quantization=q)
    if op.function in ("log", "rsqrt", "sqrt"):
        values = constant(np.arange(q.zero_point + 1, q.dtype.max + 1), quantization=q)
    kernel, real = (data_of(op.lower(rules, values)).astype(int) for rules in (profile, ONNX))
    return int(abs(kernel - real).max(initial=0))
