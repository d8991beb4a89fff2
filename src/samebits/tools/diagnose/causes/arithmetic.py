"""Kernels that compute in too few bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array
from samebits.layers.lstm import Lstm
from samebits.tools.diagnose.causes.candidate import Hypothesis, Suspect
from samebits.tools.diagnose.graph.dequantized import to_stored
from samebits.tools.diagnose.graph.subgraphs import Step

_INT16 = np.iinfo(np.int16)


def risky_pairs(weights: Array) -> Array:
    """Which neighbours among `weights[O, K]`, in int8, can pass int16 when given uint8 inputs."""
    first, second = weights[:, 0 : weights.shape[1] // 2 * 2 : 2], weights[:, 1::2]
    return np.asarray(255 * abs(first.astype(np.int32) + second) > _INT16.max)


def pairable_weights(step: Step) -> Array | None:
    """The int8 weights `[O, K]` of a layer that x86 kernels compute with `vpmaddubsw`."""
    op = step.op
    if not isinstance(op, layers.Convolution | layers.FullyConnected | tosa.Conv):
        return None
    x, stored = step.node.inputs[0], step.node.inputs[1].data
    if stored is None or stored.dtype != np.int8 or x.dtype.bits != 8:
        return None
    depthwise = not isinstance(op, layers.FullyConnected) and op.groups > 1 == stored.shape[-1]
    return None if depthwise else stored.reshape(len(stored), -1)


def _lost_to_saturation(rows: Array, weights: Array) -> Array:
    """What clipping each pair of products takes from `rows[M, K] @ weights[O, K].T`."""
    lost = np.zeros((len(weights), len(rows)), np.int32)
    columns = np.ascontiguousarray(rows.T, np.int32)
    for channel, risky in enumerate(risky_pairs(weights)):
        at, own = 2 * np.flatnonzero(risky), weights[channel, :, None].astype(np.int32)
        pairs = columns[at] * own[at] + columns[at + 1] * own[at + 1]
        lost[channel] = np.sum(np.clip(pairs, _INT16.min, _INT16.max) - pairs, axis=0)
    return lost.T


def pair_saturation(s: Suspect) -> Iterator[Hypothesis]:
    if not s.in_runtime or (weights := pairable_weights(s.step)) is None:
        return
    op, (operand, filters, _) = s.step.op, s.step.node.inputs
    q, kernel = operand.quantization, filters.shape[1:-1]
    zero_point = op.input_zp if isinstance(op, tosa.Conv) else q.zero_point if q else 0
    origin = zero_point - operand.dtype.min  # as uint8
    unit = 1 if isinstance(op, tosa.Conv) else s.bias.step

    def saturated(y: Array, x: Array) -> Array:
        raw = (to_stored(x, operand.type).astype(np.int16) - operand.dtype.min).astype(np.uint8)
        groups = 1
        if isinstance(op, layers.Convolution | tosa.Conv):
            groups = op.groups
            taps = [met for _, met in op.window.taps(raw, kernel, origin)]
            raw = np.stack([met.reshape(-1, groups, met.shape[-1] // groups) for met in taps], 2)
        rows = raw.reshape(-1, groups, weights.shape[1]).swapaxes(0, 1)
        lost = map(_lost_to_saturation, rows, np.split(weights, groups))
        return np.asarray(y + np.hstack(list(lost)).reshape(y.shape) * unit, y.dtype)

    if risky_pairs(weights).any():
        claim = "clips each pair of uint8 × int8 products to int16, as x86 kernels without VNNI do"
        yield s.edit(claim, after=saturated)


def gate_saturation(s: Suspect) -> Iterator[Hypothesis]:
    if s.in_runtime and isinstance(s.step.op, Lstm) and s.step.op.output:
        claim = "clips an LSTM's recurrent product to int16 before it adds it to the gate"
        profile = replace(s.segment.profile, lstm_sum="saturated")
        yield Hypothesis(claim, replace(s.segment, profile=profile))


def _halved(x: Array, *_: Array) -> Array:
    return x.astype(np.float16).astype(x.dtype)


def fp16(s: Suspect) -> Iterator[Hypothesis]:
    if s.step.is_view or not s.step.node.outputs[0].dtype.is_float:
        return
    halved = s.step
    for at, constant in s.step.constants.items():
        if constant.real.dtype.kind == "f":
            halved = halved.with_constant(at, _halved(constant.real))
    if s.step.is_linear:
        yield s.with_weights("stores the weights in float16", halved.constants[1].real)
    if s.step.constants:
        yield s.edit("stores the layer's constants in float16", halved)
    if s.step.node.inputs[0].dtype.is_float:
        for step in dict.fromkeys((halved, s.step)):
            yield s.edit("computes in float16", replace(step, before=_halved, after=_halved))
        yield s.edit("rounds the result to float16", after=_halved)
