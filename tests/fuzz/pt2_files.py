""".pt2 files to damage: a program for each line of the operators' tests, and some whole ones."""

import inspect
import io
import json
import zipfile
from functools import partial

import numpy as np

import samebits.formats.pytorch.operators  # noqa: F401  (fills the registry)
from samebits.formats.pytorch.registry import READERS
from tests.formats.pytorch.families import FAMILIES, expressions_of
from tests.fuzz.damage import FLOATS, Editor, edit_elements, other_number, places, tables_with
from tests.fuzz.kind import ModelKind, in_helper

GRAPH = "models/model.json"
PROGRAMS = ("writes", "remembers", "decides", "varying", "network")
OPTIONS = ["", "none", "tanh", "floor", "reflect", "same", "sum", "amax", "ortho", "ij,jk->ik"]
SYMBOL = "Symbol('s0', positive=True, integer=True)"
EXPRESSIONS = [
    *(SYMBOL, f"Mul(Integer(0), {SYMBOL})", f"Pow({SYMBOL}, Integer(64))", f"Mod({SYMBOL}, 0)"),
    *("Float('nan')", "oo", "1 << -1", "(-1) ** 0.5", "L['inputs'][0].size()[9]", "L", "max()"),
    *("-" * 5000 + "1", "s0 / 2", "L['inputs'][0].size()[0] % 2 == 0", "floor(oo)"),
]


def export_expression(expression):
    from tests.formats.pytorch import test_operators as cases
    from tests.formats.pytorch.programs import exported

    return exported(cases.program_of([expression]), cases.X, cases.N)


def export_program(name):
    from tests.formats.pytorch import test_programs as cases
    from tests.formats.pytorch.programs import Function, exported, randn, torch

    match name:
        case "writes":
            return exported(Function(cases.writes), randn(4, 6), torch.tensor([3, -4]))
        case "remembers":
            return exported(cases.stateful(), randn(2, 1), torch.tensor([1]))
        case "decides":
            model = Function(cases.decides, layer=torch.nn.Linear(3, 3))
            return exported(model, randn(3), torch.tensor(2))
        case "varying":
            free = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
            model = Function(lambda _, x: x[:, 1:].flatten() + x.shape[0] // 2 * x.shape[1])
            return exported(model, randn(3, 6), dynamic_shapes=((free,),))
    return exported(cases.small_network(), randn(1, 3, 8, 8))


def pt2_families():
    for family in FAMILIES:
        for expression in expressions_of(family):
            yield family, partial(in_helper, export_expression, expression)
    for name in PROGRAMS:
        yield "whole programs", partial(in_helper, export_program, name)


def annotation_of(parameter, is_first):
    """A lambda has none."""
    if parameter.annotation is not parameter.empty:
        return str(parameter.annotation)
    return "Value" if is_first else "Value Sizes int"


def any_argument(annotation, found, rng):
    """One that suits a reader's parameter with this annotation, as a rule."""
    tensors = [dict(holder[key]) for holder, key in found["as_tensor"]] or [{"name": "x"}]
    integers = [other_number(1, rng) for _ in range(rng.choice([0, 1, 1, 2, 2, 4]))]
    choices = {
        "Sequence[Value]": {"as_tensors": rng.choices(tensors, k=len(integers))},
        "Value": {"as_tensor": rng.choice(tensors)},
        "Operand": {"as_tensor": rng.choice(tensors)},
        "Sizes": {"as_ints": integers},
        "Dims": {"as_ints": integers},
        "int": {"as_int": other_number(1, rng)},
        "float": {"as_float": rng.choice(FLOATS)},
        "bool": {"as_bool": rng.random() < 0.5},
        "str": {"as_string": rng.choice(OPTIONS)},
        "None": {"as_none": True},
    }
    suitable = [choices[word] for word in annotation.split() if word in choices]
    return rng.choice(suitable if suitable and rng.random() < 0.9 else list(choices.values()))


class Pt2(Editor):
    """The tree has each entry of the archive by its name, parsed if it is JSON."""

    SHAPE, SIZES, TYPES = "sizes", ("as_int", "as_ints[]"), ("dtype", "as_scalar_type")
    TELLING = ("as_ints", "as_ints[]", "as_float", "as_bool", "as_tensors", "inputs", "outputs")
    OPERATORS = sorted(READERS)

    def parse(self, content):
        archive = zipfile.ZipFile(io.BytesIO(content))
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        return {name: json.loads(x) if ".json" in name else x for name, x in entries.items()}

    def write(self, tree):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, x in tree.items():
                if x is not None:
                    data = x if isinstance(x, bytes) else json.dumps(x)
                    archive.writestr(zipfile.ZipInfo(f"model/{name}"), data)
        return file.getvalue()

    def forget_sizes(self, tree):
        """Otherwise a result of another shape would be refused before anything used it."""
        graph = tree[GRAPH]["graph_module"]["graph"]
        given = {x["as_tensor"]["name"] for x in graph["inputs"]}
        for name, tensor in graph["tensor_values"].items():
            if name not in given:
                unknown = ({"expr_str": "u0", "hint": size} for size in tensor["sizes"])
                tensor["sizes"] = [{"as_expr": size} for size in unknown]

    def constant(self, tree, found, rng):
        if stored := [name for name in tree if name.startswith("data/") and "_" in name[-3:]]:
            name = rng.choice(stored)
            tree[name] = edit_elements(tree[name], np.dtype(rng.choice(["f4", "i8"])), rng)

    def operator(self, tree, found, rng):
        """Any operator, with arguments of the types that it takes."""
        if found["target"]:
            node, name = rng.choice(tables_with(found, "target")), rng.choice(self.OPERATORS)
            first, *others = inspect.signature(READERS[name].function).parameters.values()
            node["target"] = f"torch.ops.{name}"
            node["inputs"] = [
                {"name": x.name, "arg": any_argument(annotation_of(x, x is first), found, rng)}
                for x in (first, *others)
                if x.name not in ("context", "dtype")
                if x.default is x.empty or rng.random() < 0.5
            ]
            self.forget_sizes(tree)

    def argument(self, tree, found, rng):
        if given := [x for node in tables_with(found, "target") for x in node["inputs"]]:
            ((kind, _),) = (chosen := rng.choice(given))["arg"].items()
            kinds = {"as_tensor": "Value", "as_ints": "Sizes", "as_string": "str"}
            chosen["arg"] = any_argument(kinds.get(kind, kind.removeprefix("as_")), found, rng)
            self.forget_sizes(tree)

    def expression(self, tree, found, rng):
        if found["expr_str"] and rng.random() < 0.7:
            rng.choice(tables_with(found, "expr_str"))["expr_str"] = rng.choice(EXPRESSIONS)
        else:
            tree[GRAPH]["guards_code"] = [rng.choice(EXPRESSIONS)]

    def structure(self, tree, found, rng):
        """The nesting of the arguments and of the results is JSON inside a string."""
        if peers := found["in_spec"] + found["out_spec"]:
            holder, key = rng.choice(peers)
            self.any_field(inner := json.loads(holder[key]), places(inner), rng)
            holder[key] = json.dumps(inner)

    def edits(self):
        calls = self.operator, self.argument
        return *super().edits(), *calls * 4, self.expression, self.structure


PT2 = ModelKind("pt2", 0.4, pt2_families, Pt2())
