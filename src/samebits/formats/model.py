"""The interface that the reader of every format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from samebits.content import Content
from samebits.errors import InputError, UnsupportedError, support
from samebits.formats.hosted import HostedFile
from samebits.formats.interface import ModelInterface, open_shape_error
from samebits.formats.ops.operands import NeedsValuesError, refuse_failing_constants
from samebits.formats.refusals import NeedsSessionError, RefusedError
from samebits.formats.staging import ONLY_SESSIONS, is_staged
from samebits.ir import Array, DType, Graph, Label, Shape, TensorInfo, TensorType, Value, constant
from samebits.ir.floats import portable_floats
from samebits.progress import activity
from samebits.snapshot import Snapshot

if TYPE_CHECKING:
    from samebits.formats.partitions import Partitioner
    from samebits.formats.rounded_weights import Rounder
    from samebits.formats.stored import BatchNorm, StoredBias


class SignatureKeys(NamedTuple):
    """A TFLite signature: its own key, and the name of the input or output for each key in it."""

    key: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class AddedOutputs(NamedTuple):
    """Tensors to add to the outputs, in a file for `folder`. The rest is as for `Model.read`."""

    names: Sequence[str]
    folder: Path
    shapes: Mapping[str, Shape]
    constants: Mapping[str, Array]


OWN_OUTPUTS = "samebits.own_outputs"
"""The key, in an instrumented file's metadata, of the number of outputs that it had before."""
SOURCE_FORMAT = "samebits.source_format"
"""The key, in a converted ONNX file's metadata, of the format that it was first made from."""
MESSAGE_BYTES = 2**31 - 2**24  # Protobuf's sizes and FlatBuffers' offsets have 31 bits


def fits_one_message(size: int) -> bool:
    return size < MESSAGE_BYTES


def after_own_outputs(names: Sequence[str], recorded: str) -> Sequence[str]:
    """The outputs that `instrument` added, given the text stored under `OWN_OUTPUTS`."""
    return names[int(recorded) :] if recorded.isdecimal() and len(recorded) < 9 else ()


class Model(ModelInterface, ABC):
    """A parsed file. It becomes a graph once the shapes of its inputs are known.

    A reader sets `format`, `default_numerics`, `inputs` and `outputs`, and implements `build` and
    `operator_names`. That is enough for every command: all the other members have defaults.
    """

    format: ClassVar[str]
    """The name of the format, which is also the suffix of its files."""
    is_legalized: ClassVar[bool] = False
    """Whether the graph's layers already have the forms that TFLite's kernels take."""
    is_from_tflite: bool = False
    """Whether `convert` made it from a TFLite file, to whose kernels its layers can go back."""
    may_have_state: bool = True
    """False if the format has no variables that last from one run to the next."""
    has_tensor_indices: ClassVar[bool] = False
    """Whether a dump may identify a tensor by its position in `tensor_names`."""
    can_add_outputs: ClassVar[bool] = False
    """Whether it implements `with_added_outputs`."""

    is_portable: bool = False
    """Whether it is read under the portable float contract. Its `Source` says."""
    can_be_staged: bool = False
    """Whether `partitioner` can cut the model between any two nodes, and loses no state."""
    signatures: Sequence[SignatureKeys] = ()
    other_signatures: Mapping[str, int] = {}
    """The signatures that run another graph than the first, and the position of that graph."""
    shared_variables: frozenset[str] = frozenset()
    """The names of the states that it has in common with other signatures, if it shares them."""
    stores_float16: bool = False
    """Whether it has float16 constants, though its graph may hold them as float32."""
    repeated_outputs: Sequence[str] = ()
    """Names that the file lists more than once. Each is one output, at its first position."""
    added_outputs: Sequence[str] = ()
    """The last outputs, if `samebits instrument` added them. They are no part of the interface."""
    external: Snapshot = Snapshot()
    """Other files that hold part of the model."""
    external_names: Sequence[str] = ()
    """Their paths from the model's folder, as the model spells them."""
    operator_definitions: Mapping[str, Any] = {}
    """The custom operators by name, as plugins had defined them when the model was opened."""
    source_lines: Mapping[str, str] = {}
    """For the name of a node, the line of the program that it was traced from, as `file.py:12`."""

    def __init__(self, content: Content, path: Path | None):
        self.content = content
        """The model as other runtimes take it. A reader of a text format replaces this."""
        self.name = name_of(path)
        self.path = path and path.absolute()  # external data may be read after a change of folder

    @property
    def dependencies(self) -> Sequence[Path]:
        return self.external.paths

    @property
    def signature_graphs(self) -> dict[str, int]:
        """The position of each signature's graph."""
        return {**{x.key: 0 for x in self.signatures}, **self.other_signatures}

    def for_signature(self, key: str | None, shares_variables: bool) -> Model:
        """The model that runs this signature, or else the first graph."""
        if key is not None and not (isinstance(key, str) and key in self.signature_graphs):
            keys = ", ".join(map(repr, self.signature_graphs)) or "none"
            raise InputError(f"{self.name} has no signature {key!r}. Its signatures are: {keys}.")
        return self

    @abstractmethod
    def build(self, inputs: Mapping[str, Value]) -> Graph:
        """The canonical model graph, given a value for each input. Constants are not inputs."""

    @abstractmethod
    def operator_names(self) -> Iterable[str]:
        """One for each node in the file, as its format spells it. This needs no shapes."""

    def check_interface(self) -> None:
        """Refuse inputs and outputs that the back ends cannot hold, whatever their shapes."""

    @property
    def extensible(self) -> bool:
        """Whether a plugin could change what the model means. If not, it needs no fingerprint."""
        return False

    @property
    def custom_operators(self) -> Mapping[str, Any]:
        """A plugin's definitions of operators that this model uses, by name."""
        return {}

    def fingerprint(self, shapes: Mapping[str, Shape], constants: Mapping[str, Array]) -> str:
        """Identifies whatever decides the graph, besides these arguments and the model's files."""
        return ""

    @activity("reading the model")
    def read(
        self,
        shapes: Mapping[str, Shape] | None = None,
        constants: Mapping[str, Array] | None = None,
    ) -> Graph:
        """The model graph for these input shapes, with the inputs in `constants` frozen."""
        inputs = self.input_values(shapes, constants)
        try:
            with portable_floats(self.is_portable):
                graph = self.build(inputs)
        except NeedsValuesError as needed:
            for name in needed.names:  # it may also name state, or a loop-carried value
                support(
                    name in inputs and not inputs[name].is_constant,
                    f"the model's shapes depend on {name!r}, which changes as it runs. "
                    "Export it with fixed shapes.",
                )
            raise
        except RefusedError as refusal:
            if is_staged() or not (refusal.waiting and self.can_be_staged):
                raise
            parts = str(refusal).rpartition("\n")[0]
            raise NeedsSessionError(f"{parts}\n{ONLY_SESSIONS}", refusal.locations) from None
        refuse_failing_constants(graph.nodes)
        return graph

    def output_shape(
        self, name: str, shapes: Mapping[str, Shape], constants: Mapping[str, Array]
    ) -> Shape:
        """A reader may leave out the nodes that this output does not need."""
        return self.read(shapes, constants).outputs[name].shape

    def input_values(
        self, shapes: Mapping[str, Shape] | None, constants: Mapping[str, Array] | None
    ) -> dict[str, Value]:
        self.check_interface()
        inputs = {}
        for info in self.inputs:
            if constants and info.name in constants:
                value = _frozen(constants[info.name], info)
            elif (shape := (shapes or {}).get(info.name, info.static_shape)) is not None:
                value = Value(TensorType(DType.of(info.dtype), shape, info.quantization))
            else:
                raise open_shape_error(info)
            value.set_label(Label(info.name))
            inputs[info.name] = value
        return inputs

    # The rest works on the file itself, for the commands that need more than its graph.

    def partitioner(self) -> Partitioner | None:
        """For stages and `--fallback`. None if the file cannot be cut into smaller ones."""
        return None

    def hosted(self) -> HostedFile:
        """For `compile`: what a plug-in needs to recognise the file in its home runtime."""
        return HostedFile()

    def copy_metadata_to(self, tflite: Content) -> tuple[Content, list[str]]:
        """For `convert`: `tflite` with this model's metadata, and the entries that did not fit."""
        return tflite, []

    def tensor_names(self, graph: Graph | None) -> list[str]:
        """For `diff`: the tensors that a dump may hold. `graph` is None if it is not yet read."""
        values = (y for node in (graph.nodes if graph else ()) for y in node.outputs)
        computed = dict.fromkeys(y.label.name for y in values if y.label)
        return [*(info.name for info in (*self.inputs, *self.outputs)), *computed]

    def extract(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Content:
        """For `diff --repro`: a file of the nodes between these tensors, given by example."""
        raise UnsupportedError(f"cutting a {self.format} file")

    def with_added_outputs(self, request: AddedOutputs) -> Content:
        """For `instrument`: the model with more outputs after its own."""
        raise self._cannot("add outputs to")

    def with_signature_first(self, key: str) -> Content:
        """For `diff`: the model as a file whose first graph is one of `other_signatures`."""
        raise UnsupportedError(f"a {self.format} file has no signatures")

    def batch_norms(self) -> Mapping[str, BatchNorm]:
        """For `diff`: those with constant parameters, by the name of their node."""
        return {}

    def channel_factors(self) -> Mapping[str, Array]:
        """For `diff`: the constants of products that reading may fold away, by their node."""
        return {}

    def stored_biases(self) -> Iterable[StoredBias]:
        """For `check`: the bias of each quantised layer, as the file stores it."""
        return ()

    def with_biases(self, biases: Mapping[StoredBias, Array]) -> Content:
        """For `check --fix`: the model as a single file, with these biases replaced."""
        raise self._cannot("edit")

    def with_rounded_weights(self, bits: int, rounder: Rounder) -> Content:
        """For `quantize --weights`: the model as a single file, with its weights in integers."""
        raise self._cannot("edit")

    def may_saturate_pairs(self) -> bool:
        """For `check`: whether its runtime could clip sums of pairs of int8 products, on x86."""
        return False

    def _cannot(self, action: str) -> UnsupportedError:
        return UnsupportedError(
            f"samebits cannot {action} {self.format} files. Use the .onnx or .tflite file that "
            "`samebits convert` makes of it."
        )


def _frozen(values: Array, info: TensorInfo) -> Value:
    """An input as a constant. An array of objects holds sizes that vary, and becomes a formula."""
    from samebits.tosa import sized  # a cached program starts without the operators

    if np.asarray(values).dtype == object:
        return sized(list(values.flat), DType.of(info.dtype), values.shape)
    return constant(values, DType.of(info.dtype), info.quantization)


def name_of(path: Path | None) -> str:
    """What messages call a model."""
    return str(path) if path else "the model"


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
