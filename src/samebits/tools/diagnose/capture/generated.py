"""Inputs that exercise a model: whole tables of ids, masks that mask, and smooth and noisy data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Graph, Node, Shape, TensorInfo, TensorType, Value
from samebits.ir.graph import readers_of
from samebits.layers import UNBOUNDED, Bounds
from samebits.tools.diagnose.graph.dequantized import limits_of, quantize
from samebits.tools.diagnose.graph.input_mapping import is_numeric, tensor_type
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_SHORTEST_SMOOTH_AXIS = 8  # shorter ones hold channels, or a batch
_SIGMAS = 2.5  # how many standard deviations of the data fit between its mean and a range's end
_SMALL_INTEGERS = 10
_KEEP_THE_RANGE = tosa.Movement | layers.Pooling | layers.ImageResize


@dataclass(frozen=True)
class Distribution:
    """A kind of data: a standard normal signal, `smooth` or not, times `gain` plus `offset`.

    `extreme` data is meant to reach clamps and branches, and may be unlike anything real.
    """

    name: str
    smooth: bool
    gain: float = 1.0
    offset: float = 0.0
    positive: bool = False
    extreme: bool = False


ORDINARY = (
    Distribution("noise", False),
    Distribution("smooth data", True),
    Distribution("smooth positive data", True, 0.25, 0.5, positive=True),
    Distribution("quiet smooth data", True, 0.4),
    Distribution("smooth data below zero", True, 0.7, -0.5),
    Distribution("smooth data above zero", True, 0.7, 0.5),
    Distribution("positive noise", False, 0.25, 0.5, positive=True),
)
EXTREME = (
    Distribution("loud data", True, 8, extreme=True),
    Distribution("data from 0 to 255", True, 64, 128, positive=True, extreme=True),
    Distribution("faint data", True, 0.02, extreme=True),
)
SEARCHING = tuple(
    Distribution(f"data around {offset * gain:g}", offset == 0, gain, offset * gain, extreme=True)
    for gain in (1, 4, 30, 0.1, 1000)
    for offset in (0, 2, -2)
)


def _passes_values_on(node: EditableNode) -> bool:
    """Whether it only moves, averages, scales or shifts them."""
    if node.is_affine:
        return not (node.op.name == "Div" and 0 in node.constants)
    has_indices = not all(x.dtype.is_float for x in node.variables)
    return not has_indices and (node.only_rounds or isinstance(node.op, _KEEP_THE_RANGE))


@dataclass(frozen=True)
class QuantizedInput:
    """The `tensor` that an input is first quantised to, and the `path` that leads to it."""

    source: Value
    tensor: Value
    path: Subgraph

    @staticmethod
    def of(network: EditableNetwork | None, name: str) -> QuantizedInput | None:
        source = network and network.graph.inputs.get(name)
        if not (network and source and (source.quantization or source.dtype.is_float)):
            return None
        reached, tensor = {source}, source
        for node in network.nodes.values():
            if tensor.quantization:
                break
            if not reached.isdisjoint(node.inputs) and _passes_values_on(node):
                reached.add(tensor := node.output)
        path = network.subgraph(tensor, network.readers.keys() - reached)
        return QuantizedInput(source, tensor, path) if tensor.quantization else None

    @property
    def bounds(self) -> Bounds:
        """The values of the input that saturate no part of the tensor."""
        path = self.path.unclamped(self.path.nodes)
        shift, one = (
            path.evaluate([np.full(x.shape, at * (x is self.source), "f4") for x in path.inputs])
            for at in (0, 1)
        )
        moved = one != shift
        ends = [(end - shift)[moved] / (one - shift)[moved] for end in limits_of(self.tensor.type)]
        low, high = np.minimum(*ends).max(initial=-np.inf), np.maximum(*ends).min(initial=np.inf)
        return Bounds(float(low), float(high))


def index_readers(graph: Graph, name: str) -> Iterator[Node]:
    """The lookups and checks that get an input as their index, give or take a cast or an offset."""
    readers, pending = readers_of(graph), [graph.inputs[name]] if name in graph.inputs else []
    seen = set(pending)
    while pending:
        value = pending.pop()
        for node in readers.get(value, ()):
            op, y = node.op, node.outputs[0]
            if isinstance(op, tosa.Gather | tosa.Check) and node.inputs[1] is value:
                yield node
            if isinstance(op, tosa.Gather) or y in seen or y.dtype.bits < 32:
                continue
            moves = isinstance(op, tosa.Movement | tosa.Check | tosa.Cast | tosa.Annotate)
            shifts = isinstance(op, tosa.Elementwise | layers.Binary | layers.Clip)
            if moves or (shifts and value.dtype.is_integer and y.dtype.is_integer):
                seen.add(y)
                pending.append(y)


def _indices(graph: Graph, name: str) -> range | None:
    """The values that an input may have, if it is an index."""
    low, ends = 0, []
    for node in index_readers(graph, name):
        if not isinstance(node.op, tosa.Check):
            ends.append(node.inputs[0].shape[1])
        elif node.op.requirement.high < np.iinfo(np.int32).max:
            low = max(low, node.op.requirement.low)
            ends.append(node.op.requirement.high + 1)
    return range(low, min(ends)) if ends and low < min(ends) else None


@dataclass(frozen=True)
class InputRole:
    """What the graphs, and the input's name, tell about the values that it takes."""

    info: TensorInfo
    shape: Shape
    bounds: Bounds
    indices: range | None

    @staticmethod
    def of(
        info: TensorInfo, shape: Shape, uses: Sequence[tuple[EditableNetwork, str]]
    ) -> InputRole:
        """`uses` has each graph that takes the input, and its name there."""
        bounds, indices = UNBOUNDED, None
        for network, name in uses:
            if quantized := QuantizedInput.of(network, name):
                bounds = bounds.then(quantized.bounds)
            elif info.dtype.itemsize >= 4:
                indices = indices or _indices(network.checked, name)
        return InputRole(info, shape, bounds, indices)

    @property
    def is_mask(self) -> bool:
        return "mask" in self.info.name.lower() and self.info.quantization is None

    @property
    def may_be_ids(self) -> bool:
        """Whether it is named like token ids, for which no table was found."""
        named = re.search(r"ids|token", self.info.name, re.IGNORECASE)
        return bool(named) and self.indices is None and not is_numeric(self.info)

    def draw(self, distribution: Distribution, rng: np.random.Generator, beside_ids: bool) -> Array:
        """An integer input of unknown use is taken for a mask if it is `beside_ids`."""
        info, shape = self.info, self.shape
        is_unknown = self.indices is None and not is_numeric(info)
        if self.is_mask or (is_unknown and beside_ids and shape):
            values = _padding_mask(shape, rng)
        elif self.indices and shape and "position" in info.name.lower():
            counting = np.minimum(np.arange(shape[-1]), self.indices.stop - 1)
            values = np.broadcast_to(counting, shape)
        elif self.indices:
            values = rng.integers(self.indices.start, self.indices.stop, shape)
        elif is_unknown:
            wide = distribution.extreme and info.dtype.kind != "b"
            values = rng.integers(0, _SMALL_INTEGERS if wide else 2, shape)
        else:
            tensor = tensor_type(info, shape)
            return quantize(self._measurements(distribution, rng, tensor), tensor)
        return np.array(values, info.dtype)

    def _measurements(
        self, distribution: Distribution, rng: np.random.Generator, tensor: TensorType
    ) -> Array:
        low, high = self.bounds
        if tensor.dtype.is_integer and tensor.quantization is None:
            low, high = tensor.dtype.min, tensor.dtype.max
        signal = (
            _smooth(self.shape, rng)
            if distribution.smooth
            else rng.standard_normal(self.shape, "f4")
        )
        values = distribution.gain * signal + distribution.offset
        if not (low < high and np.isfinite(high - low)):
            return np.asarray(abs(values) if distribution.positive else values)
        # The range says what the model was calibrated on, and beyond it one side would saturate.
        if distribution.positive:
            values = (low + high) / 2 + signal * (high - low) / (2 * _SIGMAS)
        else:
            centre = 0 if min(-low, high) > (high - low) / 8 else (low + high) / 2
            values = centre + values * min(centre - low, high - centre) / _SIGMAS
        return np.asarray(np.clip(values, low, high))


def _padding_mask(shape: Shape, rng: np.random.Generator) -> Array:
    """Ones and then zeros, since fused attention kernels take a mask for a length."""
    if not shape:
        return np.asarray(rng.integers(0, 2))
    lengths = rng.integers((shape[-1] + 1) // 2, shape[-1], (*shape[:-1], 1), endpoint=True)
    return np.asarray(np.arange(shape[-1]) < lengths)


def _smooth(shape: Shape, rng: np.random.Generator) -> Array:
    """Equal power at every scale, as images and sounds have: the sum of ever coarser blocks."""
    long = [axis for axis, size in enumerate(shape) if size >= _SHORTEST_SMOOTH_AXIS]
    total, octaves = rng.standard_normal(shape, "f4"), 1
    while long and total.size and (width := 2**octaves) < max(shape):
        coarse = [n // width + 2 if axis in long else n for axis, n in enumerate(shape)]
        blocks = rng.standard_normal(coarse, "f4")
        for axis in long:
            blocks = blocks.take((np.arange(shape[axis]) + rng.integers(width)) // width, axis)
        total, octaves = total + blocks, octaves + 1
    return np.asarray(total / np.float32(octaves**0.5))
