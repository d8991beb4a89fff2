"""The kernels of a check, which leave a verdict for the runtime to act on."""

from __future__ import annotations

import math
from collections.abc import Callable

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.operators.plain import whole_kernels
from samebits.ir import DType, TensorType, Value
from samebits.ir.sizes import ceil_div, may_be_zero, typical, varies
from samebits.numerics.scalar import Expr, const, minimum, select

_VERDICT = TensorType(DType.INT32, (3,))  # an `sb_verdict`
_ONE_BLOCK = 1024  # elements; a larger tensor is searched in blocks, in parallel


@whole_kernels.register
def _check(op: tosa.Check, group: Group) -> list[Kernel]:
    """The last kernel writes the verdict, and nothing else."""
    tested = group.root.inputs[1]

    def store_verdict(b: Builder, block: Index, found: Expr) -> None:
        holds = ~_breaks(op, found)
        if may_be_zero(size := tested.type.size):
            holds |= Index.of(size).expr < 1
        words = holds, found, _high_word(found)
        verdict = b.tensor(Value(_VERDICT))
        for at, word in enumerate(words):
            b.store(verdict, at, word.cast(DType.INT32))

    if typical(tested.type.size) <= _ONE_BLOCK:
        return [_search(op, tested, 1, store_verdict)]
    blocks = math.isqrt(typical(tested.type.size))
    firsts = Value(TensorType(tested.dtype, (blocks,)))
    return [
        _search(op, tested, blocks, lambda b, block, x: b.store(b.tensor(firsts), block, x)),
        _search(op, firsts, 1, store_verdict),
    ]


def _search(
    op: tosa.Check, tested: Value, blocks: int, store: Callable[[Builder, Index, Expr], None]
) -> Kernel:
    """Finds each block's first element that fails the check, or else one that passes."""
    b, size = Builder(), tested.type.size
    elements, length = b.tensor(tested), ceil_div(size, blocks)
    with b.work(blocks) as block:
        found = b.let(const(0, elements.dtype))
        with b.when(Index.of(size).expr > 0):
            stop = ((block + 1) * length).at_most(size)
            first = b.let((stop - 1).expr)
            with b.loop(stop, block * length) as at:  # a minimum, which compilers vectorise
                fails = _breaks(op, elements.load(at))
                b.assign(first, minimum(first, select(fails, at.expr, DType.INT32.max)))
            b.assign(found, elements.load(Index.within(first, size)))
        store(b, block, found)
    b.kernel.cost = typical(size)
    return b.kernel


def _breaks(op: tosa.Check, x: Expr) -> Expr:
    return op.is_broken_by(x, lambda n: Index.of(n).expr.cast(x.dtype) if varies(n) else int(n))


def _high_word(x: Expr) -> Expr:
    """The upper 32 bits of `x` as an int64. A narrower `x` needs no int64, which GPUs may lack."""
    return x >> 32 if x.dtype.size == 8 else select(x < 0, const(-1, DType.INT32), 0)
