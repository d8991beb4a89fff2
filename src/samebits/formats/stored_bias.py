"""The bias of a quantised layer as a file stores it, which the model graph does not keep."""

from __future__ import annotations

from dataclasses import dataclass

from samebits.ir import Array


@dataclass(frozen=True, eq=False)
class StoredBias:
    """
    Attributes:
        position: the layer's subgraph and node index in its file, for replacing its bias.
        tensor: the name of the layer's output.
        declared: the scales that the bias declares, if it does.
        steps: input scale times weight scale, the scale that integer kernels assume for the bias.
        output_step: the output's scale, or zero if it is not known.
        wide: whether the layer's accumulator may be int64.
    """

    position: tuple[int, int]
    tensor: str
    stored: Array
    declared: Array | None
    steps: Array
    output_step: float
    wide: bool = False
