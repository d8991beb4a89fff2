"""Where the lanes of a vector lie in memory, measured from the first one."""

from __future__ import annotations

from collections.abc import Hashable

from samebits.codegen.loop_ir.index import Counter, Index
from samebits.ir.sizes import polynomial_of, structure, varies

_FAR = 1 << 48  # beyond any fixed distance between two lanes


def plane_of(offset: int) -> int:
    """Offsets in one plane are a fixed distance apart. Lane 0 is in plane 0."""
    return (offset + _FAR // 2) // _FAR


class LaneIndices:
    """Evaluates indices for single values of the counter `lane`.

    The distance between two lanes may vary with the sizes, as between the planes of an image.
    Comparing such distances would add guards. So an *offset* is always a number, in which a
    multiple of `_FAR` stands for the part that varies.
    """

    def __init__(self, lane: Counter):
        self._lane = lane
        self._planes: dict[Hashable, tuple[int, int]] = {0: (0, 0)}  # its number, and its distance
        self._at: dict[tuple[Index, int], Index] = {}

    def at(self, index: Index, lane: int) -> Index:
        if (index, lane) not in self._at:
            self._at[index, lane] = index.substitute({self._lane: Index.of(lane)})
        return self._at[index, lane]

    def offsets(self, index: Index, lanes: range) -> list[int] | None:
        """Each lane's offset from lane 0. None if that depends on another counter."""
        if (found := index.distances(self._lane, lanes)) is None:
            found = []
            for lane in lanes:
                if (distance := self.at(index, lane) - self.at(index, 0)).terms:
                    return None
                found.append(distance.offset)
        return [n if type(n) is int else self._offset_for(n) for n in found]

    def _offset_for(self, distance: int) -> int:
        if not varies(distance):
            return int(distance)
        fixed = polynomial_of(distance).constant
        key, varying = structure(distance - fixed), distance - fixed
        return self._planes.setdefault(key, (len(self._planes), varying))[0] * _FAR + fixed

    def distance(self, offset: int) -> int:
        """The size that an offset stands for."""
        number, varying = list(self._planes.values())[plane_of(offset)]
        return varying + offset - number * _FAR
