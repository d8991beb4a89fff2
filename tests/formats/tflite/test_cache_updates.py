"""STABLEHLO_SCATTER and DYNAMIC_UPDATE_SLICE, and updating a variable in place with them."""

import numpy as np
import pytest

from samebits import Session, UnsupportedError
from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.program import build_program
from samebits.loader import Source
from tests.formats.tflite.oracles import assert_like_home, f, feeds, ours
from tests.support.checks import assert_same_bits
from tests.support.tflite_models import op, subgraph, tensor, tflite_model


def combiner(kind):
    old, new = f(), f()
    if kind is None:
        return subgraph(inputs=[old, new], outputs=[new])
    return subgraph(op(f"STABLEHLO_{kind}", [old, new], f()))


def scatter(x, indices, updates, y, window=(1,), inserted=(0,), indexed=(0,)):
    return op(
        "STABLEHLO_SCATTER",
        [x, indices, updates],
        y,
        updateWindowDims=list(window),
        insertedWindowDims=list(inserted),
        scatterDimsToOperandDims=list(indexed),
        indexVectorDim=1,
        updateComputationSubgraphIndex=1,
    )


@pytest.mark.parametrize("kind", [None, "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
def test_scatter_is_like_litert(kind):
    """Windows overlap, and one lies partly past the end."""
    starts = [[0, 1], [2, 0], [0, 2], [1, 4]]
    x, updates = f(3, 5, 2), f(4, 2, 2)
    node = scatter(x, tensor("int32", [4, 2]), updates, f(3, 5, 2), (1, 2), (0,), (0, 1))
    model = tflite_model(node, inputs=[x, updates, node.inputs[1]], subgraphs=[combiner(kind)])
    assert_like_home(model, feeds(model, given=[starts]), "litert-ref", factor=0)


def test_another_update_is_refused():
    node = scatter(f(6, 4), [[1]], f(1, 4), f(6, 4))
    with pytest.raises(UnsupportedError, match="an update by STABLEHLO_SUBTRACT"):
        Session(tflite_model(node, subgraphs=[combiner("SUBTRACT")]), backend="reference")


@pytest.mark.parametrize("kind", ["STABLEHLO_SCATTER", "DYNAMIC_UPDATE_SLICE"])
def test_a_variable_is_updated_in_place(kind):
    def handle():
        return op("VAR_HANDLE", [], tensor("resource", []), sharedName="cache", container="")

    old, new, row, first, own = f(512, 4), f(512, 4), f(1, 4), handle(), handle()
    if kind == "STABLEHLO_SCATTER":
        update = scatter(old, tensor("int32", [1, 1]), row, new)
    else:
        update = op(kind, [old, row, tensor("int32", [2])], new)
    start = op("ASSIGN_VARIABLE", [*first.outputs, np.zeros((512, 4), "f4")], [])
    model = tflite_model(
        op("CALL_ONCE", [], [], initSubgraphIndex=2),
        own,
        op("READ_VARIABLE", own.outputs, old),
        update,
        op("ASSIGN_VARIABLE", [*own.outputs, new], []),
        op("REDUCE_MAX", [new, [0]], f(4)),
        subgraphs=[combiner(None), subgraph(first, start)],
    )
    source, runs = Source(model), feeds(model, 6)
    program = build_program(source.to_tosa(source.model.read()), CpuTarget(GENERIC))
    assert program.arena_size < 512 * 4 * 4
    assert_same_bits(ours(model, runs, backend="cpu"), ours(model, runs))
    assert_like_home(model, [{k: abs(x) for k, x in run.items()} for run in runs], "litert-ref", 0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_quantised_cache_starts_at_its_zero_point(backend):
    def q(*shape, name=None):
        return tensor("uint8", shape, 0.5, 100, name=name)

    row, at = q(1, 2, name="row"), tensor("int32", [2], name="at")
    update = op("DYNAMIC_UPDATE_SLICE", [q(3, 2, name="old"), row, at], q(3, 2, name="new"))
    session = Session(tflite_model(update), backend=backend, state={"old": "new"})
    for position in (2, 0):
        assert session.run({"row": np.uint8([[position, 200]]), "at": [position, 0]}) == {}
    assert session.state["old"].tolist() == [[0, 200], [100, 100], [2, 200]]
