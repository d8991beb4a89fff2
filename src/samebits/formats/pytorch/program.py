"""An exported program as plain data, for the reader and for the runner that calls PyTorch.

The JSON follows torch/_export/serde/schema.py. A value is named after the module that computes it,
as in `layer1.0.conv1/conv2d_1`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from samebits.content import Content
from samebits.errors import UnsupportedError
from samebits.formats.pytorch.archive import SCALAR_TYPES, STRIDED, Archive
from samebits.formats.pytorch.expressions import Path

_FRAME = re.compile(r'File "([^"\n]*)", line (\d+)')
_INSIDE_TORCH = re.compile(r"(^|[/\\])torch[/\\](nn|_\w+|fx|export|utils|amp|functional)\b|^<")
_MODULE = re.compile(r"(?:^|;)[^,;]*,([^,;]*),")
_WEIGHTS = ("parameter", "buffer", "tensor_constant")
_NUMBERS = {"int": "int64", "float": "float32", "bool": "bool"}


@dataclass(frozen=True)
class Reference:
    """An argument that the program computes: a tensor, or else a number such as a size."""

    name: str
    kind: str  # "tensor", or the NumPy type of a number

    @property
    def is_tensor(self) -> bool:
        return self.kind == "tensor"


class Enumerated(NamedTuple):
    """A scalar type, layout, memory format or device, by PyTorch's name for it."""

    name: str


class Opaque(NamedTuple):
    """An argument of a kind that is never decoded, such as an object."""

    kind: str


_ENUMERATIONS: dict[str, Mapping[int, str]] = {
    "as_scalar_type": SCALAR_TYPES,
    "as_layout": {STRIDED: "strided"},
    "as_memory_format": dict(
        enumerate(("contiguous_format", "channels_last", "channels_last_3d", "preserve_format"), 1)
    ),
}


@dataclass(frozen=True)
class TensorMeta:
    """A tensor as tracing saw it. In `shape`, a size that varies is an expression."""

    dtype: str
    shape: tuple[int | str, ...]
    example: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class AtenCall:
    """`operator` is as in `aten.add`. `arguments` has a name for each, which may be empty."""

    name: str
    operator: str
    overload: str
    arguments: Sequence[tuple[str, Any]]
    results: Sequence[Reference | None]
    is_complex: bool = False

    @property
    def operands(self) -> list[Reference]:
        return list(references([value for _, value in self.arguments]))

    @property
    def first(self) -> Any:
        return self.arguments[0][1] if self.arguments else None

    @property
    def is_in_place(self) -> bool:
        """As `aten.add_` and `aten.__iand__` are."""
        return re.fullmatch(r"aten\.(\w*[^_]_|__i\w+__)", self.operator) is not None


@dataclass(eq=False)
class AtenBlock:
    """A graph. `results` are arguments, so they may be numbers or None."""

    parameters: list[Reference] = field(default_factory=list)
    calls: list[AtenCall] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)

    def all_calls(self) -> Iterator[AtenCall]:
        for call in self.calls:
            yield call
            for _, value in call.arguments:
                yield from value.all_calls() if isinstance(value, AtenBlock) else ()


def references(argument: Any) -> Iterator[Reference]:
    if isinstance(argument, Reference):
        yield argument
    elif isinstance(argument, list):
        for item in argument:
            yield from references(item)


def number_type(x: Reference | float) -> str:
    """The type of the tensor that stands for a number among the inputs or outputs."""
    return x.kind if isinstance(x, Reference) else _NUMBERS[type(x).__name__]


def _only(union: Mapping[str, Any]) -> tuple[str, Any]:
    ((kind, value),) = union.items()
    return kind, value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _example(size: Mapping[str, Any]) -> int:
    """A size that the data decides has no example."""
    kind, value = _only(size)
    return int(value if kind == "as_int" else (value.get("hint") or {}).get("as_int", 2))


def _recorded(meta: Mapping[str, Any]) -> TensorMeta:
    dtype = SCALAR_TYPES.get(meta["dtype"], "unknown") if meta["layout"] == STRIDED else "sparse"
    shape = (
        _text(x["as_expr"]["expr_str"]) if "as_expr" in x else _example(x) for x in meta["sizes"]
    )
    sizes, strides = (tuple(map(_example, meta[key])) for key in ("sizes", "strides"))
    return TensorMeta(dtype, tuple(shape), sizes, strides, _example(meta["storage_offset"]))


def _source_line(metadata: Mapping[str, str]) -> str:
    """The innermost frame in the model's own code."""
    frames = _FRAME.findall(metadata.get("stack_trace") or "")
    own = [frame for frame in frames if not _INSIDE_TORCH.search(frame[0])] or frames
    return ":".join(own[-1]) if own else ""


def _leaves(tree: Mapping[str, Any], fields: Mapping[str, Any], path: Path = ()) -> Iterator[Path]:
    """The path to each leaf of a pytree. Its classes are only named, and never imported."""
    if tree["type"] is None:
        yield path
        return
    children, keys = tree["children_spec"], tree["context"]
    if tree["type"] == "collections.namedtuple":
        keys = fields.get(keys, {}).get("field_names")
    elif isinstance(keys, str) and keys[:1] == "[":
        keys = json.loads(keys)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass
        keys = keys[0]
    is_named = isinstance(keys, list) and len(keys) == len(children)
    for at, child in enumerate(children):
        key = keys[at] if is_named and isinstance(keys[at], str | int) else at
        yield from _leaves(child, fields, (*path, key))


class AtenProgram:
    """Blocks that only switch gradients or autocast off are inlined into `main`.

    Attributes:
        inputs: by the path to each from the arguments of `forward`.
        flat_positions: where each comes among all arguments, which may include constants.
        outputs: by name. An output is a `Reference` or a number.
        weights: the key in the archive of each parameter, buffer and constant.
        ranges: the least and the greatest value of each symbol, where it has them.
        guards: Python expressions that the inputs' sizes must satisfy.
    """

    def __init__(self, content: Content, name: str):
        self.archive = Archive(content, name)
        self.tensors: dict[str, TensorMeta] = {}
        self.source_lines: dict[str, str] = {}
        self.inputs: dict[Path, Reference] = {}
        self.flat_positions: dict[Path, int] = {}
        self.outputs: dict[str, Any] = {}
        self.weights: dict[str, str] = {}
        self.main, self._taken = AtenBlock(), set[str]()
        with self.archive.parsing():
            whole = self.archive.program
            self.guards = list(map(_text, whole.get("guards_code") or ()))
            self.ranges = {
                key: tuple(
                    None if x[end] is None else int(x[end]) for end in ("min_val", "max_val")
                )
                for key, x in whole["range_constraints"].items()
            }
            self._parse(whole["graph_module"])

    @cached_property
    def used(self) -> set[str]:
        operands = (x for call in self.main.all_calls() for x in call.operands)
        blocks = (
            x for c in self.main.all_calls() for _, x in c.arguments if isinstance(x, AtenBlock)
        )
        results = references([block.results for block in (self.main, *blocks)])
        return {x.name for x in (*operands, *results)}

    def is_complex(self, x: object) -> bool:
        recorded = self.tensors.get(x.name) if isinstance(x, Reference) else None
        return recorded is not None and recorded.dtype == "complex64"

    def _unique(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _parse(self, module: Mapping[str, Any]) -> None:
        graph, specs = module["graph"], module["signature"]
        calling = module["module_call_graph"][0]["signature"]
        fields = module.get("treespec_namedtuple_fields") or {}
        ins, outs = (
            _leaves(json.loads(calling[key])[1], fields) for key in ("in_spec", "out_spec")
        )
        names: dict[str | int, str] = dict(enumerate(calling.get("forward_arg_names") or ()))
        paths = [
            (key if by_keyword else names.get(key, key), *rest) for by_keyword, key, *rest in ins
        ]
        scope, targets, numbered = _Scope(self, graph), {}, list(enumerate(paths))
        for spec, given in zip(specs["input_specs"], graph["inputs"], strict=True):
            kind, details = _only(spec)
            if kind in _WEIGHTS:
                key = _text(details[f"{kind}_name"])
                (x,) = scope.define(given, name=key)
                self.weights[x.name], targets[key] = key, x
            elif kind in ("user_input", "constant_input"):
                at, path = numbered.pop(0)
                for x in scope.define(given, name=_joined(path, "input")):
                    self.flat_positions[path] = at
                    self.inputs[path] = targets[_only(given)[1].get("name")] = x
            else:
                scope.define(given)  # an object or a token, for an operator that will be refused
        # Outputs take their names before the nodes do.
        output_names = iter([self._unique(_joined(path, "output")) for path in outs])
        results = scope.parse_into(self.main)
        for spec, y in zip(specs["output_specs"], results, strict=True):
            kind, details = _only(spec)
            if kind == "user_output":
                name = next(output_names, None) or self._unique("output")
                if isinstance(y, Reference | int | float):
                    self.outputs[name] = y
            elif kind.endswith("_mutation"):  # a functional program returns what it would write
                target = targets[details[f"{kind.removesuffix('_mutation')}_name"]]
                arguments = [("self", target), ("src", y)]
                self.main.calls.append(
                    AtenCall(target.name, "aten.copy_", "default", arguments, [])
                )
            elif kind != "token":
                raise UnsupportedError(
                    f"{self.archive.name} has an output of the kind {kind!r}. "
                    "Export the forward pass alone."
                )
        self.main.results = list(self.outputs.values())


def _joined(path: Path, unnamed: str) -> str:
    return "_".join(map(str, path if path and isinstance(path[0], str) else (unnamed, *path)))


class _Scope:
    """The names of one graph in the file, and what they stand for."""

    def __init__(self, program: AtenProgram, graph: Mapping[str, Any]):
        self._program, self._graph = program, graph
        self._values: dict[str, Any] = {}

    def define(self, given: Mapping[str, Any], module: str = "", name: str = "") -> list[Reference]:
        found = []
        for raw, kind in _names(given):
            unique = self._program._unique(name or (f"{module}/{raw}" if module else raw))
            self._values[raw] = Reference(unique, kind)
            found.append(self._values[raw])
            if kind == "tensor":
                self._program.tensors[unique] = _recorded(self._graph["tensor_values"][raw])
        return found

    def _bind(self, given: Sequence[Mapping[str, Any]], values: Sequence[Any]) -> None:
        slots = [name for x in given for name in [raw for raw, _ in _names(x)] or [""]]
        self._values.update(zip(slots, values, strict=True))

    def parse_into(self, block: AtenBlock) -> list[Any]:
        """Appends the graph's calls to `block`, and returns its results."""
        for node in self._graph["nodes"]:
            operator, overload = _operator(_text(node["target"]))
            given = [x["arg"] for x in node["inputs"]]
            if (at := _inlined_body(operator, given)) is not None:
                inner = _Scope(self._program, given[at]["as_graph"]["graph"])
                inner._bind(inner._graph["inputs"], list(map(self._argument, given[at + 1 :])))
                self._bind(node["outputs"], inner.parse_into(block))
                continue
            metadata = node.get("metadata") or {}
            module = ["", *_MODULE.findall(metadata.get("nn_module_stack") or "")][-1]
            arguments = [(_text(x["name"]), self._argument(x["arg"])) for x in node["inputs"]]
            results: list[Reference | None] = []
            for output in node["outputs"]:
                results += self.define(output, module) or [None]
            own = _text(node.get("name") or operator)
            name = results[0].name if results and results[0] else f"{module}/{own}".lstrip("/")
            tensors = references([*results, *(x for _, x in arguments)])
            is_complex = any(map(self._program.is_complex, tensors))
            block.calls.append(AtenCall(name, operator, overload, arguments, results, is_complex))
            if line := _source_line(metadata):
                self._program.source_lines[name] = line
        return list(map(self._argument, self._graph["outputs"]))

    def _argument(self, given: Mapping[str, Any]) -> Any:
        kind, value = _only(given)
        match kind:
            case "as_none":
                return None
            case "as_int" | "as_float" | "as_bool" | "as_string":
                # An infinity is a string.
                convert: Any = {"as_int": int, "as_float": float, "as_bool": bool}.get(kind, _text)
                return convert(value)
            case "as_name":
                return self._values[value]
            case "as_tensor":
                return self._values[value["name"]]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._argument(value)
            case "as_device":
                return Enumerated("cpu")
            case "as_graph":
                scope, block = _Scope(self._program, value["graph"]), AtenBlock()
                block.parameters = [x for p in value["graph"]["inputs"] for x in scope.define(p)]
                block.results = scope.parse_into(block)
                return block
            case _ if kind in _ENUMERATIONS and value in _ENUMERATIONS[kind]:
                return Enumerated(_ENUMERATIONS[kind][value])
            case _ if kind.endswith("s") and isinstance(value, list):
                return [self._argument({kind[:-1]: item}) for item in value]
        return Opaque(kind.removeprefix("as_"))


def _names(given: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The values that an input or a result defines, and the kind of each."""
    kind, value = _only(given)
    if kind in ("as_tensor", "as_tensors"):
        return [(_text(x["name"]), "tensor") for x in (value if kind == "as_tensors" else [value])]
    if kind.startswith("as_sym_"):
        items = value if isinstance(value, list) else [value]
        return [
            (_text(x["as_name"]), _NUMBERS[kind[7:].rstrip("s")]) for x in items if "as_name" in x
        ]
    return []


def _operator(target: str) -> tuple[str, str]:
    """`torch.ops.aten.add.Tensor` has an overload, but `_operator.add` has none."""
    if not target.startswith("torch.ops."):
        return target, ""
    parts = target.split(".")
    return ".".join(parts[2:4]), ".".join(parts[4:])


def _inlined_body(operator: str, given: Sequence[Mapping[str, Any]]) -> int | None:
    """The position of the graph, among the arguments of a wrapper that changes no value."""
    if operator == "higher_order.wrap_with_set_grad_enabled":
        return 1
    if operator == "higher_order.wrap_with_autocast" and given[2] == {"as_bool": False}:
        return 4
    return None
