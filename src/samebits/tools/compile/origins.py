"""What a library keeps of each model's file, for the TensorFlow Lite API and the plug-ins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from samebits.formats.hosted import HostedFile
from samebits.formats.model import Model, SignatureKeys, repeated
from samebits.ir import Array, Graph

_RUNTIMES = {"tflite": "LiteRT", "onnx": "ONNX Runtime"}


@dataclass(frozen=True)
class Origin:
    """An `sb_origin`. The default is for a graph that came from no file."""

    format: str = ""
    hosted: HostedFile = field(default_factory=HostedFile)
    frozen: Mapping[str, Array] = field(default_factory=dict)
    obstacle: str = ""
    signatures: Sequence[SignatureKeys] = ()
    shared_variables: frozenset[str] = frozenset()

    @property
    def runtime(self) -> str | None:
        """The one that can run the file with the library as its plug-in."""
        return None if self.obstacle else _RUNTIMES.get(self.format)

    @staticmethod
    def of(file: Model, graph: Graph, inputs: set[str], frozen: Mapping[str, Array]) -> Origin:
        """`graph` and `inputs` are those that were compiled."""
        hosted, obstacle = file.hosted(), ""
        variables = repeated(x.name for x in graph.states if x.is_variable_tensor)
        if kept := [x.name for x in file.inputs if x.name not in inputs and x.name not in frozen]:
            obstacle = f"the library keeps input {kept[0]!r} as state. Compile it without --state."
        elif clashes := [name for name in variables if name in hosted.indices]:
            obstacle = f"two subgraphs have a variable tensor {clashes[0]!r}. Rename one of them."
        return Origin(file.format, hosted, frozen, obstacle, file.signatures, file.shared_variables)
