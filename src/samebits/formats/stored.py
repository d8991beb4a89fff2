"""Parameters as a file stores them, which the model graph has folded away or requantised."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from samebits.ir import Array


@dataclass(frozen=True, eq=False)
class BatchNorm:
    """A batch normalisation, which computes `(x - mean) * gain + offset`."""

    scale: Array
    offset: Array
    variance: Array
    epsilon: float
    node: str = ""

    @property
    def gain(self) -> Array:
        return np.asarray(self.scale / np.sqrt(self.variance + self.epsilon))


@dataclass(frozen=True, eq=False)
class StoredBias:
    """The bias of a quantised layer.

    Attributes:
        position: the layer's subgraph and node index in its file, for replacing its bias.
        tensor: the name of the layer's output.
        declared: the scales that the bias declares, if it does.
        accumulator_scales: input scale times weight scale, which kernels assume for the bias.
        output_scale: the output's scale, or zero if it is not known.
        wide: whether the layer's accumulator may be int64.
    """

    position: tuple[int, int]
    tensor: str
    stored: Array
    declared: Array | None
    accumulator_scales: Array
    output_scale: float
    wide: bool = False
