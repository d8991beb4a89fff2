"""From MLIR text to a TOSA module, which is then read as a `.tosa` file is."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from samebits.content import Content
from samebits.errors import InvalidModelError, require, support
from samebits.formats.mlir import literals
from samebits.formats.mlir.syntax import (
    STRING,
    Operation,
    Region,
    Text,
    entries_of,
    items_of,
    parse_text,
    unquoted,
)
from samebits.formats.model import name_of, repeated
from samebits.formats.refusals import Refusals
from samebits.formats.tosa.module import SHAPE, Module, TosaBlock, TosaOperator, TosaTensor
from samebits.formats.tosa.reader import TosaModel
from samebits.formats.tosa.specification import SIGNATURES

_DEFAULTS = {"nan_mode": "PROPAGATE", "local_bound": "false"}
_NAMING = ("tosa.tensor_name", "tf_saved_model.index_path", "ml_program.identifier")
_IGNORE_SIGNS = {"CONST", "IDENTITY", "CONCAT", "PAD", "RESHAPE", "REVERSE", "SLICE", "TILE"}
_IGNORE_SIGNS |= {"TRANSPOSE", "SELECT", "GATHER", "SCATTER", "COND_IF", "WHILE_LOOP"}
_MAX_ALIASES = 16  # followed from one location
_NEXT_STEP = "Lower the model to TOSA 1.0 alone, with static shapes, in LLVM 21 or later."


def read_mlir(content: Content, path: Path | None) -> TosaModel:
    text = parse_text(str(content, "utf-8-sig", "replace"), name_of(path))
    return TosaModel(_Reader(text).module(), content, path)


class _Scope:
    """A block that is being read. A region may use the values of the blocks around it."""

    def __init__(self, name: str, outer: _Scope | None):
        self.block, self.outer = TosaBlock(name, [], [], []), outer
        self.values: dict[str, TosaTensor] = {}
        self.captured: dict[TosaTensor, TosaTensor] = {}  # each outer tensor, and its copy here

    def lookup(self, name: str) -> TosaTensor:
        if name not in self.values:
            require(self.outer, f"nothing before it computes {name}")
            assert self.outer
            outer = self.outer.lookup(name)
            self.values[name] = inner = replace(outer)
            if inner.data is None:
                self.captured[outer] = inner
            else:  # it may be a zero point or a shape, which must stay constant
                kind = "CONST_SHAPE" if inner.dtype == SHAPE else "CONST"
                self.block.operators.append(TosaOperator(kind, [], [inner]))
        return self.values[name]


class _Reader:
    def __init__(self, text: Text):
        self.text, self.refusals, self.numbers = text, Refusals(), itertools.count()
        self.variables: dict[str, TosaTensor] = {}

    def module(self) -> Module:
        operations = self.text.operations
        while [op.name for op in operations] == ["builtin.module"] and operations[0].regions:
            operations = operations[0].regions[0].operations
        main = _main_function([op for op in operations if op.name == "func.func" and op.regions])
        scope = _Scope("main", None)
        for op in operations:
            if op.name != "func.func":
                self.operation(op, scope)
        with self.reading(main):
            self.region(main.regions[0], scope)
        self.refusals.check(_NEXT_STEP)
        self.name_interface(main, scope.block)
        return Module(scope.block, list(self.variables.values()))

    @contextmanager
    def reading(self, op: Operation) -> Iterator[None]:
        with self.refusals.reading(op.name, self.location(op)):
            try:
                yield
            except (ValueError, OverflowError) as error:
                raise InvalidModelError(f"it has a malformed value ({str(error)[:80]})") from None

    def location(self, op: Operation) -> str:
        """The name or the place that the operation came from, or else its own line."""
        text = op.location
        for _ in range(_MAX_ALIASES):
            found = re.search(rf"({STRING})(:\d+)?|#[\w.$]+", text)
            if found and found[1]:
                return unquoted(found[1]) + (found[2] or "")
            text = self.text.aliases.get(found[0], "") if found else ""
        return f"line {op.line}"

    def define(self, scope: _Scope, name: str, type_: str) -> TosaTensor:
        require(name not in scope.values, f"{name} is set twice")
        prefix = f"{scope.block.name}/" if scope.outer else ""
        scope.values[name] = tensor = literals.tensor_of(prefix + name, type_)
        return tensor

    def region(self, region: Region, scope: _Scope) -> None:
        scope.block.inputs = [self.define(scope, *argument) for argument in region.arguments]
        ends = [op.name for op in region.operations[-1:]] in (["func.return"], ["tosa.yield"])
        require(ends, "its last operation must return the results")
        *operations, terminator = region.operations
        for op in operations:
            self.operation(op, scope)
        scope.block.outputs = list(map(scope.lookup, terminator.operands))

    def operation(self, op: Operation, scope: _Scope) -> None:
        name = op.name.removeprefix("tosa.").upper()
        if not op.name.startswith("tosa.") or name not in SIGNATURES:
            self.refusals.add(op.name, self.location(op))
        else:
            with self.reading(op):
                if name == "VARIABLE":
                    self.declare(op)
                else:
                    scope.block.operators.append(self.operator(name, op, scope))
        for result in op.results:  # after a refusal, so that reading goes on
            scope.values.setdefault(result, TosaTensor(result, "unknown", ()))

    def declare(self, op: Operation) -> None:
        given = op.attributes
        name = unquoted(given.get("sym_name") or given.get("name", ""))
        if op.result_types:
            variable = literals.tensor_of(name, op.result_types[0])
        else:
            sizes = literals.tensor_of(name, given.get("var_shape", "").rpartition(":")[2].strip())
            shape = literals.elements_of(given.get("var_shape", ""), sizes, {}).ravel().tolist()
            variable = TosaTensor(name, literals.element_type(given.get("type", "")), tuple(shape))
        if initial := given.get("initial_value"):
            variable.data = literals.elements_of(initial, variable, self.text.resources)
        self.variables[name] = variable

    def operator(self, name: str, op: Operation, scope: _Scope) -> TosaOperator:
        require(len(op.results) == len(op.result_types), "each result must have a type")
        inputs = list(map(scope.lookup, op.operands))
        operator = TosaOperator(name, inputs, [], sources=(self.location(op),))
        # An attribute with a dialect's prefix is a note, which any pass may drop.
        given = {key: text for key, text in op.attributes.items() if "." not in key}
        wanted = SIGNATURES[name].attributes
        spare = self.regions(op, operator, scope) if name in ("COND_IF", "WHILE_LOOP") else []
        results = map(self.define, itertools.repeat(scope), op.results, op.result_types)
        operator.outputs = [*results, *spare]
        if name in ("VARIABLE_READ", "VARIABLE_WRITE"):
            variable = unquoted(given.pop("name", ""))
            require(variable in self.variables, f"the variable {variable!r} is not declared")
            side = operator.inputs if name == "VARIABLE_READ" else operator.outputs
            side.append(self.variables[variable])
        elif name in ("CONST", "CONST_SHAPE") and "values" in given:
            values = given.pop("values")
            for y in operator.outputs:
                y.data = literals.elements_of(values, y, self.text.resources)
        for key in sorted(given.keys() - wanted):
            support(given[key] == "false", f"the attribute {key}, which TOSA 1.0 lacks")
        for key in (key for key in wanted if key not in operator.attributes):
            support(key in given or key in _DEFAULTS, f"no {key}, which TOSA 1.0 needs")
            text, dtype = (
                given.get(key) or _DEFAULTS.get(key, ""),
                inputs[0].dtype if inputs else "",
            )
            operator.attributes[key] = literals.attribute_of(key, text, dtype)
        _check_signs(operator)
        return operator

    def regions(self, op: Operation, operator: TosaOperator, scope: _Scope) -> list[TosaTensor]:
        """Outer values become operands. Returns the further outputs that a loop then has."""
        require(len(op.regions) == 2, "it must have two regions")
        scopes = [_Scope(f"region{next(self.numbers)}", scope) for _ in op.regions]
        for region, inner in zip(op.regions, scopes):
            self.region(region, inner)
        captured = list(scopes[0].captured | scopes[1].captured)
        operator.inputs += captured
        for key, inner in zip(SIGNATURES[operator.name].attributes, scopes):
            copies = [inner.captured.get(x) or replace(x) for x in captured]
            inner.block.inputs += copies
            inner.block.outputs += copies if key == "body_graph" else []
            operator.attributes[key] = inner.block
        carried = captured if operator.name == "WHILE_LOOP" else []
        return [replace(x, name=f"{scopes[1].block.name}/after {x.name}") for x in carried]

    def name_interface(self, function: Operation, main: TosaBlock) -> None:
        inputs = _names(function, "input", "arg_attrs", len(main.inputs))
        outputs = _names(function, "output", "res_attrs", len(main.outputs))
        for x, name in zip(main.inputs, inputs):
            x.name = name
        named = set(main.inputs)
        for at, (y, name) in enumerate(zip(main.outputs, outputs)):
            if y in named and y.name != name:
                main.outputs[at] = copy = replace(y, data=None)
                main.operators.append(TosaOperator("IDENTITY", [y], [copy]))
            main.outputs[at].name = name
            named.add(main.outputs[at])
        for name in repeated(x.name for x in named):
            raise InvalidModelError(f"two inputs or outputs are named {name!r}. Rename one.")


def _check_signs(operator: TosaOperator) -> None:
    """TOSA would take an unsigned tensor's bits as signed numbers."""
    if operator.name == "RESCALE":
        for end, tensors in (("input", operator.inputs), ("output", operator.outputs)):
            is_unsigned = any(x.is_unsigned for x in tensors[:1])
            flag = f"{end}_unsigned"
            support(
                operator.attributes[flag] or not is_unsigned, f"an unsigned {end} but no {flag}"
            )
    elif operator.name not in _IGNORE_SIGNS:
        tensors = [*operator.inputs, *operator.outputs]
        support(not any(x.is_unsigned for x in tensors), "unsigned tensors")


def _main_function(functions: Sequence[Operation]) -> Operation:
    by_name = {unquoted(op.attributes.get("sym_name", "")): op for op in functions}
    public = [op for op in functions if "private" not in op.attributes.get("sym_visibility", "")]
    require(
        "main" in by_name or len(public) == 1,
        f"the file has {len(public)} public functions. Name the one to run `main`.",
    )
    return by_name.get("main") or public[0]


def _names(function: Operation, side: str, key: str, count: int) -> list[str]:
    """From the attributes that exporters give to each input or output, or to the function."""
    names = [f"{side}_{n}" for n in range(count)]
    entry_function = entries_of(function.attributes.get("tf.entry_function", "{}"))
    if (listed := unquoted(entry_function.get(f"{side}s", ""))).count(",") == count - 1 and listed:
        names = listed.split(",")
    for at, text in zip(range(count), items_of(function.attributes.get(key, "[]"))):
        given = entries_of(text)
        if found := re.search(STRING, " ".join(given.get(key, "") for key in _NAMING)):
            names[at] = unquoted(found[0])
    return names
