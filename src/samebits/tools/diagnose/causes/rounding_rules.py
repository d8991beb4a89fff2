"""Naming the rounding rule that a runtime follows in a layer, by reproducing its bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, get_args, get_type_hints

import numpy as np

from samebits.errors import SamebitsError
from samebits.ir import Array
from samebits.numerics.profiles import PROFILES, Profile, Scaling
from samebits.tools.diagnose.graph.subgraphs import Segment

_CHOICES = {
    name: get_args(hint) for name, hint in get_type_hints(Profile).items() if get_args(hint)
}
del _CHOICES["lstm_sum"]  # saturating is a fault, and not a way to round
_TELLING_ROWS = 8  # with fewer values to a channel, some rule fits each by chance
_VARIED = 2  # of the fields that a lowering asks for, the first ones decide its arithmetic


@dataclass(frozen=True)
class Rule:
    """The arithmetic that came closest to a runtime's bits, and gave all of them if `exact`.

    `asked` are the fields of `profile` that the layer depends on. `remainder` is the arithmetic of
    the channels that `profile` got wrong.
    """

    profile: Profile
    asked: tuple[str, ...]
    exact: bool = True
    remainder: Profile | None = None

    def named_against(self, other: Rule) -> str:
        """In the terms that tell it from `other`."""
        if not self.exact:
            return "a rule that no profile has"
        profiles = [x for rule in (self, other) for x in (rule.profile, rule.remainder) if x]
        telling = (at for at in self.asked if len({getattr(x, at) for x in profiles}) > 1)
        if (field := next(telling, next(iter(self.asked), None))) is None:
            return "exact arithmetic"
        rest = f" ({_name(self.remainder, field)} in the last channels)" if self.remainder else ""
        return _name(self.profile, field) + rest


def _name(profile: Profile, field: str) -> str:
    choice = getattr(profile, field)
    if choice in get_args(Scaling):
        return f"{choice} rounding"
    return (
        f"the {choice} kernel"
        if field == "kernels"
        else f"the {choice} {field.replace('_', ' ')} rule"
    )


def _replay_recording(segment: Segment, stored: Sequence[Array]) -> tuple[Array, tuple[str, ...]]:
    """The replay, and the fields of the profile that its lowering asked for."""
    asked: dict[str, None] = {}

    class Recording(Profile):
        def __getattribute__(self, name: str) -> Any:
            asked[name] = None
            return super().__getattribute__(name)

    profile = Recording(**{f.name: getattr(segment.profile, f.name) for f in fields(Profile)})
    result = segment.replay(stored, profile)
    return result, tuple(name for name in asked if name in _CHOICES)


def _alternatives(profile: Profile, asked: Sequence[str]) -> Iterator[Profile]:
    for name in asked[:_VARIED]:
        for choice in _CHOICES[name]:
            if choice != getattr(profile, name):
                yield replace(profile, **{name: choice})
    if len(asked) > _VARIED:
        yield from (replace(other, lstm_sum=profile.lstm_sum) for other in PROFILES.values())


def presumed_rule(segment: Segment, stored: Sequence[Array]) -> tuple[Array, Rule]:
    """The result and the rule of a side that is defined by its profile."""
    result, asked = _replay_recording(segment, stored)
    return result, Rule(segment.profile, asked)


def find_rule(segment: Segment, stored: Sequence[Array], observed: Array) -> Rule:
    result, asked = _replay_recording(segment, stored)
    tried = [(segment.profile, result == observed)]
    alternatives = _alternatives(segment.profile, asked)
    # No other rule can make up for a fault, so the search is for results that are nearly right.
    while not tried[-1][1].all() and tried[0][1].mean() > 0.5:
        if (profile := next(alternatives, None)) is None:
            break
        try:
            tried.append((profile, segment.replay(stored, profile) == observed))
        except SamebitsError:
            continue
    profile, equal = max(tried, key=lambda entry: int(entry[1].sum()))
    if equal.all():
        return Rule(profile, asked)
    # Vector kernels often leave the last few channels to a scalar loop with another rule.
    rows = (-1, observed.shape[-1] if observed.ndim else 1)
    wrong = ~np.reshape(equal, rows).all(axis=0)
    for other, same in tried if equal.size > _TELLING_ROWS * wrong.size else ():
        if np.reshape(same, rows)[:, wrong].all():
            return Rule(profile, asked, remainder=other)
    return Rule(profile, asked, exact=False)
