"""From one sample of a data set to a model's inputs."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.errors import BackendError, InputError, InvalidModelError, SamebitsWarning
from samebits.errors.advice import advice
from samebits.formats.model import Model
from samebits.inputs.checking import checked_shape, checked_type, listed
from samebits.inputs.decoding import ImageFile
from samebits.inputs.files import is_numpy, load_numpy, names_of
from samebits.inputs.images import GivenInput, Preprocessing, for_image, in_input_type
from samebits.ir import Array, TensorInfo, kind_of

_LARGE_IMAGE = 1 << 21  # pixels, which is just above full HD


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

    @property
    def is_image(self) -> bool:
        return isinstance(self.content, bytes) and not is_numpy(self.content)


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
    """Makes a model's inputs from a sample. `inputs` are those of `model` that need a value.

    An image is resized to `image_input` if that is set, and else to the only one of `inputs`.
    """

    model: Model
    inputs: Sequence[TensorInfo]
    preprocessing: Preprocessing
    image_input: TensorInfo | None = None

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

    def image_size(self) -> dict[int, int | str]:
        """The height and the width by their axes, where a name stands for the image's own.

        It is empty if the model takes no image.
        """
        try:
            info = self._for_image()
            return {at: (info.shape or ())[at] for at in self.preprocessing.image_axes(info)}
        except InputError:
            return {}

    def keeps_size_of(self, sample: Sample) -> bool:
        return sample.is_image and any(isinstance(n, str) for n in self.image_size().values())

    def warn_of_large_images(self, samples: Iterable[Sample]) -> None:
        """Call it before the work, which at a photograph's own size may exhaust the memory."""
        with contextlib.suppress(InputError):
            if (first := next(iter(samples), None)) and self.keeps_size_of(first):
                (x,) = self(first).values()
                height, width = (x.shape[at] for at in self.image_size())
                if height * width > _LARGE_IMAGE:
                    warnings.warn(
                        f"the model's image size is free, so {first.name} keeps its "
                        f"{width}x{height} pixels, which takes much time and memory. "
                        + advice("give the size that the model is meant for with --shape"),
                        SamebitsWarning,
                        stacklevel=2,
                    )

    def _for_image(self) -> TensorInfo:
        if len(self.inputs) != 1:
            raise InputError(f"an image cannot fill {listed(self.inputs)}. Use .npz files.")
        (info,) = self.inputs
        return self.image_input or for_image(info, self.model.resizable.get(info.name, ()))

    def _given(self, sample: Sample) -> list[GivenInput]:
        content = sample.content
        if isinstance(content, OSError):
            raise InputError(f"{content.strerror}.")
        if isinstance(content, bytes):
            if not is_numpy(content):
                return [GivenInput(self._for_image(), ImageFile(content, "the file"))]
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


def sharing_image_size(
    builders: Sequence[InputBuilder], shaped: Container[str]
) -> list[InputBuilder]:
    """For models that are compared: one that takes any image size gets the pixels of the others.

    That is the size of a model that has a fixed one, or else each image's own. `shaped` are the
    inputs whose shape the user gave.
    """
    sizes = [x.image_size() for x in builders]
    if not any(isinstance(n, str) for size in sizes for n in size.values()):
        return list(builders)
    for builder, size in zip(builders, sizes):  # TFLite declares a size even where it may vary
        if size and not any(x in shaped for x in names_of(builder.inputs[0].name, builder.model)):
            resizable = builder.model.resizable.get(builder.inputs[0].name, ())
            size |= {at: "?" for at in size if at in resizable}
    along_axes = zip(*(size.values() for size in sizes if size))
    common = [next((n for n in each if isinstance(n, int)), "?") for each in along_axes]

    def resized(builder: InputBuilder, size: Mapping[int, int | str]) -> InputBuilder:
        shape = list(builder.inputs[0].shape or ())
        for (at, own), shared in zip(size.items(), common):
            shape[at] = shared if isinstance(own, str) else own
        return replace(builder, image_input=replace(builder.inputs[0], shape=tuple(shape)))

    return [resized(x, size) if size else x for x, size in zip(builders, sizes)]


@contextlib.contextmanager
def advising_image_size(builder: InputBuilder, samples: Iterable[Sample]) -> Iterator[None]:
    """Around runs of `samples`. Many a model with a free image size takes only some sizes."""
    try:
        yield
    except (InvalidModelError, BackendError) as error:
        if any(map(builder.keeps_size_of, itertools.islice(samples, 1))):
            step = advice("if the model takes only some, resize the images to one with --shape")
            error.args = (f"{error}\nEach image keeps its own size. {step}".strip(),)
        raise
