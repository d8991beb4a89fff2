"""Tensors of two graphs that should be equal, and the layers between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from samebits.ir import Value
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_MAX_EXTENSIONS = 16  # links that a pair of layers is extended past, in search of common inputs


@dataclass(frozen=True, eq=False)
class Link:
    """A tensor of A and one of B that should be equal. `layout` is None if their sizes differ."""

    a: Value
    b: Value
    layout: LayoutMap | None

    @property
    def swapped(self) -> Link:
        return Link(self.b, self.a, self.layout and self.layout.inverse)


@dataclass(frozen=True, eq=False)
class LayerPair:
    """The same layer in both graphs: two subgraphs whose inputs and output are linked.

    Both read every link of `inputs`, unless one has lost a connection or has another one.
    """

    a: Subgraph
    b: Subgraph
    inputs: tuple[Link, ...]
    output: Link

    @property
    def swapped(self) -> LayerPair:
        return LayerPair(self.b, self.a, tuple(x.swapped for x in self.inputs), self.output.swapped)


class Links:
    """Links in the order in which they were added, which can be looked up by either tensor."""

    def __init__(self, links: Iterable[Link] = ()):
        self._all: dict[Link, None] = {}
        self.by_a: dict[Value, list[Link]] = defaultdict(list)
        self.by_b: dict[Value, list[Link]] = defaultdict(list)
        for link in links:
            self.add(link)

    def add(self, link: Link) -> None:
        self._all[link] = None
        self.by_a[link.a].append(link)
        self.by_b[link.b].append(link)

    def __iter__(self) -> Iterator[Link]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)


@dataclass(frozen=True)
class _Starts:
    """One side's tensors at which the layer that ends at `output` may start."""

    links: Mapping[Value, Sequence[Link]]
    output: Link
    dropped: set[Link]

    def at(self, value: Value) -> list[Link]:
        end = self.output
        return [
            x
            for x in self.links.get(value, ())
            if x.layout and x not in self.dropped and (x.a, x.b) != (end.a, end.b)
            if not (x.a.node or x.b.node)
            or (x.a.serial <= end.a.serial and x.b.serial <= end.b.serial)
        ]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value in self.links and bool(self.at(value))


def pair_up(
    a: EditableNetwork, b: EditableNetwork, output: Link, links: Iterable[Link], loose: bool = False
) -> LayerPair | None:
    """The smallest subgraphs that end at `output` and start at the same `links`.

    State needs no link. If they have no common start nearby and the pair may be `loose`, each
    starts at its nearest links.
    """
    links, dropped = links if isinstance(links, Links) else Links(links), set[Link]()
    starts = _Starts(links.by_a, output, dropped), _Starts(links.by_b, output, dropped)
    states = {state.value for network in (a, b) for state in network.graph.states}
    nearest = None
    for _ in range(_MAX_EXTENSIONS + 1):
        sides = a.subgraph(output.a, starts[0]), b.subgraph(output.b, starts[1])
        shared = [
            link for x in sides[0].inputs for link in starts[0].at(x) if link.b in sides[1].inputs
        ]
        common = {*states, *(link.a for link in shared), *(link.b for link in shared)}
        lone = [
            own.at(x) for own, side in zip(starts, sides) for x in side.inputs if x not in common
        ]
        if not lone:
            return LayerPair(*sides, tuple(shared), output)
        if loose and not dropped and all(lone):
            nearest = LayerPair(*sides, (*shared, *(found[0] for found in lone)), output)
        # One subgraph starts at a link that the other does not use, so extend it past that link.
        if not (removable := [x for found in lone for x in found if x.a.node or x.b.node]):
            break
        dropped.add(max(removable, key=lambda link: link.a.serial))
    return nearest
