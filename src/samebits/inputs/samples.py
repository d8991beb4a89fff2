"""From one sample of a data set to a model's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.formats.model import Model
from samebits.inputs.checking import checked_shape, checked_type, listed
from samebits.inputs.decoding import ImageFile
from samebits.inputs.files import is_numpy, load_numpy, names_of
from samebits.inputs.images import GivenInput, Preprocessing, in_input_type
from samebits.ir import Array, TensorInfo, kind_of


@dataclass(frozen=True)
class Sample:
    """`content` is arrays by name, a file that is yet to be decoded, or why it was not read."""

    index: int
    name: str
    label: int | None
    content: Mapping[str, Array] | bytes | OSError

    @property
    def nbytes(self) -> int:
        if isinstance(self.content, Mapping):
            return sum(x.nbytes for x in self.content.values())
        return len(self.content) if isinstance(self.content, bytes) else 0


@dataclass(frozen=True, order=True)
class Unreadable:
    """A sample that was left out."""

    index: int
    name: str
    reason: str

    @staticmethod
    def of(sample: Sample, error: InputError) -> Unreadable:
        return Unreadable(sample.index, sample.name, str(error))

    def no_sample_error(self) -> InputError:
        return InputError(f"no sample can be used. The first is {self.name}: {self.reason}")


@dataclass(frozen=True)
class InputBuilder:
    """Makes a model's inputs from a sample. `inputs` are those of `model` that need a value."""

    model: Model
    inputs: Sequence[TensorInfo]
    preprocessing: Preprocessing

    def __call__(self, sample: Sample) -> dict[str, Array]:
        """A checked value for each input. Raises `InputError` if the sample does not give one."""
        arrays = self.preprocessing.prepare(self._given(sample))
        return {x.name: self._fitted(arrays[x.name], x) for x in self.inputs}

    def notices(self, samples: Iterable[Sample]) -> list[str]:
        """What the preprocessing leaves alone, in the first sample that can be read."""
        for sample in samples:
            with contextlib.suppress(InputError):
                return list(self.preprocessing.notices(self._given(sample)))
        return []

    def _given(self, sample: Sample) -> list[GivenInput]:
        content = sample.content
        if isinstance(content, OSError):
            raise InputError(f"{content.strerror}.")
        if isinstance(content, bytes):
            if not is_numpy(content):
                if len(self.inputs) != 1:
                    raise InputError(f"an image cannot fill {listed(self.inputs)}. Use .npz files.")
                return [GivenInput(self.inputs[0], ImageFile(content, "the file"))]
            loaded = load_numpy(content, "the file")
            content = loaded if isinstance(loaded, dict) else {"x": loaded}
        return [GivenInput(x, self._shaped(self._find(content, x), x)) for x in self.inputs]

    def _find(self, arrays: Mapping[str, Array], info: TensorInfo) -> Array:
        names = names_of(info.name, self.model)
        if len(self.inputs) == 1:
            names += arrays if len(arrays) == 1 else ["x"]
        for name in names:
            if name in arrays:
                return arrays[name]
        step = advice("add one of that name", "freeze it with --const", "feed it back with --state")
        raise InputError(f"there is no array for input {info.name!r}. {step}")

    def _fitted(self, x: Array, info: TensorInfo) -> Array:
        checked_shape(self.model, info, x.shape)
        if kind_of(x.dtype) == "f" and (kind_of(info.dtype) == "f" or info.quantization):
            return in_input_type(x, info)
        if x.dtype.kind in "biu" and info.dtype.kind in "biu" and not info.quantization:
            if np.array_equal(converted := x.astype(info.dtype), x):
                return converted
        return checked_type(info, x)

    def _shaped(self, x: Array, info: TensorInfo) -> Array:
        """`x` with the input's axes of size one, which a row of a data set often lacks."""
        ones = [1 if isinstance(size, str) else size for size in info.shape or ()]
        shapes = [x.shape, (1, *x.shape)] if info.shape is not None else [(1, *x.shape)]
        if [size for size in ones if size != 1] == [size for size in x.shape if size != 1]:
            shapes.append(tuple(ones))
        for shape in shapes:
            with contextlib.suppress(InputError):
                return x.reshape(checked_shape(self.model, info, shape))
        batched = x if x.ndim == len(ones) else x[None]
        return batched.reshape(checked_shape(self.model, info, batched.shape))
