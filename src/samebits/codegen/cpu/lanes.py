"""Filling the vectors of a dense kernel that has few output channels, in all or in each group."""

from __future__ import annotations

from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import Microkernel
from samebits.ir.sizes import ceil_div, varies

PAIR_REGISTERS = 2  # for the second pixel's input, and for its blend with the first one's
_FEWEST_PAIRS = 4  # in a tile, which would otherwise wait for its own sums
_COLUMN_LOOP = 2  # what the loop for each masked column costs, in channels


def folded(filter: Filter, width: int, isa: Isa, ukernel: Microkernel) -> Filter:
    """With few output channels, fold the filter so that neighbouring pixels share a vector.

    The folded filter has zero weights, and zero times infinity is NaN. So floats need a processor
    that can leave those lanes out, with AVX-512's masks.
    """
    is_float = ukernel.input_type.is_float
    if varies(width) or (is_float and not isa.has("blend_f32")):
        return filter
    if filter.groups > 1 or filter.window.dilation[-1] > 1:
        return filter
    assert filter.weights is not None
    outputs, *_, taps, channels = filter.weights.shape

    def depth(fold: int) -> float:
        columns = taps + (fold - 1) * filter.window.stride[-1]
        each = channels + _COLUMN_LOOP * (is_float and fold > 1)
        return ceil_div(columns * each, ukernel.group) / fold

    folds = (n for n in range(1, isa.lanes // outputs + 1) if width % n == 0)
    return filter.folded(best) if (best := min(folds, key=depth, default=1)) > 1 else filter


def tap_masks(filter: Filter) -> tuple[int, ...]:
    """For each column of a folded filter, a bit for each lane that has a tap of its own there."""
    assert filter.weights is not None
    across, outputs = filter.window.stride[-1] // filter.fold, len(filter.weights) // filter.fold
    columns, lanes = range(filter.size[-1]), range(len(filter.weights))
    taps = columns[: len(columns) - (filter.fold - 1) * across]
    return tuple(sum(1 << n for n in lanes if x - n // outputs * across in taps) for x in columns)


def paired(filter: Filter, pixels: int, isa: Isa, ukernel: Microkernel) -> Filter:
    """Pair the pixels if their last vectors of channels would be half empty, and so can be one.

    That vector blends two inputs. If it is the only one, a single load must fetch them both.
    """
    if filter.weights is None or filter.groups > 1 or filter.fold > 1 or filter.is_shared:
        return filter
    if not isa.is_x86 or varies(pixels) or pixels < 2 * _FEWEST_PAIRS:
        return filter
    outputs, *_, channels = filter.weights.shape
    vectors, apart = ceil_div(2 * outputs, isa.lanes), channels * filter.window.stride[-1]
    is_near = apart % ukernel.group == 0 and apart < ukernel.group * isa.lanes // 2
    fits = ukernel.fits(_FEWEST_PAIRS, vectors, isa.registers - PAIR_REGISTERS)
    return filter.paired() if vectors % 2 and (vectors > 1 or is_near) and fits else filter


def spans_groups(filter: Filter, isa: Isa, ukernel: Microkernel) -> bool:
    """Whether a vector holds several whole groups, and a single load fetches all their input."""
    if filter.weights is None or filter.groups == 1 or not isa.is_x86:
        return False
    outputs, (depth, rest) = len(filter.weights), divmod(filter.weights.shape[-1], ukernel.group)
    each = outputs // filter.groups
    return depth <= each < isa.lanes and not (rest or outputs % isa.lanes or isa.lanes % each)
