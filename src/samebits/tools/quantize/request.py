"""The checked arguments of `quantize`, which its two ways of working share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.inputs.checking import checked_constants, unfrozen_inputs
from samebits.inputs.datasets import DataSet
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder, Unreadable
from samebits.ir import Array, TensorInfo
from samebits.loader import Source
from samebits.tools.quantize.settings import Settings


@dataclass(frozen=True)
class QuantizeRequest:
    """If a `signature` was asked for, it is the first graph of `source`."""

    source: Source
    path: Path
    settings: Settings
    keep_float: Sequence[str]
    preprocessing: Preprocessing
    shapes: Mapping[str, Sequence[int]]
    constants: Mapping[str, ArrayLike]
    signature: str | None
    jobs: int
    scheduler: str | None

    @cached_property
    def frozen(self) -> dict[str, Array]:
        return checked_constants(self.source.model, self.constants)

    @cached_property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Those that the data fills."""
        return unfrozen_inputs(self.source.model, self.shapes, self.frozen)

    @property
    def builder(self) -> InputBuilder:
        return InputBuilder(self.source.model, self.inputs, self.preprocessing)

    def first_inputs(self, dataset: DataSet) -> dict[str, Array]:
        """From the first sample that can be read."""
        first: Unreadable | None = None
        for sample in dataset.samples():
            try:
                return self.builder(sample)
            except InputError as error:
                first = first or Unreadable.of(sample, error)
        assert first is not None
        raise first.no_sample_error()
