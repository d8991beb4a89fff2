"""Naming the rounding rule that a runtime follows in a layer, by reproducing its bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args, get_type_hints

import numpy as np

from samebits import layers
from samebits.errors import SamebitsError
from samebits.ir import Array, Quantization, TensorType, interpret
from samebits.layers import UNBOUNDED
from samebits.numerics.profiles import PROFILES, Profile, Scaling
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_CHOICES = {
    name: get_args(hint) for name, hint in get_type_hints(Profile).items() if get_args(hint)
}
del _CHOICES["lstm_sum"]  # saturating is a fault, and not a way to round
_FEWEST_ROWS = 8  # values for each channel: with fewer, some rule would fit by chance
_VARIED = 2  # only the first fields that a lowering reads are varied: they decide its arithmetic


@dataclass(frozen=True)
class RoundingRule:
    """The profile that came closest to a runtime's bits, and gave all of them if `exact`.

    `relevant` names the fields of `profile` that the layer depends on. `remainder` is a second
    profile, which reproduces the channels that the first does not. `merged` means that two
    roundings in a row were replaced by one.
    """

    profile: Profile
    relevant: tuple[str, ...]
    exact: bool = True
    remainder: Profile | None = None
    merged: bool = False

    def named_against(self, other: RoundingRule) -> str:
        """Describes the rule by the first field in which it differs from `other`."""
        if self.merged != other.merged:
            once = "one rounding, to the range that both share, for two QDQ pairs in a row"
            return once if self.merged else "the file, which rounds twice"
        if not self.exact:
            return "a rule that no profile has"
        profiles = [x for rule in (self, other) for x in (rule.profile, rule.remainder) if x]
        # Whose kernels a profile follows says least, so it is named only if nothing else differs.
        relevant = sorted(self.relevant, key=lambda name: name == "kernels")
        telling = (at for at in relevant if len({getattr(x, at) for x in profiles}) > 1)
        if (field := next(telling, next(iter(relevant), None))) is None:
            return "exact arithmetic"
        rest = f" ({_name(self.remainder, field)} in the last channels)" if self.remainder else ""
        return _name(self.profile, field) + rest


def _name(profile: Profile, field: str) -> str:
    choice = getattr(profile, field)
    if choice in get_args(Scaling):
        return f"{choice} rounding"
    kind = "kernel" if field == "kernels" else f"{field.replace('_', ' ')} rule"
    return f"the {choice} {kind}"


def _run_recording(subgraph: Subgraph, stored: Sequence[Array]) -> tuple[Array, tuple[str, ...]]:
    """Runs the subgraph exactly, and also returns the profile's fields that its lowering read."""
    graph, read = subgraph.lowered(subgraph.profile)
    return interpret(graph, stored)[0], tuple(name for name in read if name in _CHOICES)


def _alternatives(profile: Profile, relevant: Sequence[str]) -> Iterator[Profile]:
    for name in relevant[:_VARIED]:
        for choice in _CHOICES[name]:
            if choice != getattr(profile, name):
                yield replace(profile, **{name: choice})
    if len(relevant) > _VARIED:
        yield from (replace(other, lstm_sum=profile.lstm_sum) for other in PROFILES.values())


def presumed_rule(subgraph: Subgraph, stored: Sequence[Array]) -> tuple[Array, RoundingRule]:
    """The result and the rule of a side whose tensors are computed, not observed."""
    result, relevant = _run_recording(subgraph, stored)
    return result, RoundingRule(subgraph.profile, relevant)


def _merges_roundings(subgraph: Subgraph, stored: Sequence[Array], observed: Array) -> bool:
    """ONNX Runtime replaces two pairs of QuantizeLinear and DequantizeLinear by one."""
    rounded = [node for node in subgraph.nodes if node.limits != UNBOUNDED]
    if len(rounded) != 2 or not isinstance(rounded[1].op, layers.Requantize):
        return False
    low, high = rounded[0].limits.then(rounded[1].limits)
    dtype = rounded[1].output.dtype
    if not (scale := (high - low) / (dtype.max - dtype.min)):
        return False
    shared = Quantization.of(
        dtype, scale, np.clip(round(dtype.min - low / scale), dtype.min, dtype.max)
    )
    real = subgraph.evaluate([dequantize(x, y.type) for x, y in zip(stored, subgraph.inputs)])
    once = quantize(real, TensorType(dtype, real.shape, shared))
    return np.allclose(shared.real(once), dequantize(observed, subgraph.output.type), 1e-6, 0)


def find_rule(subgraph: Subgraph, stored: Sequence[Array], observed: Array) -> RoundingRule:
    result, relevant = _run_recording(subgraph, stored)
    tried = [(subgraph.profile, result == observed)]
    alternatives = _alternatives(subgraph.profile, relevant)
    # Another rule cannot make up for a fault, so search only if most values are already right.
    while not tried[-1][1].all() and tried[0][1].mean() > 0.5:
        if (profile := next(alternatives, None)) is None:
            break
        try:
            tried.append((profile, subgraph.run_exact(stored, profile) == observed))
        except SamebitsError:
            continue
    profile, equal = max(tried, key=lambda entry: int(entry[1].sum()))
    if equal.all():
        return RoundingRule(profile, relevant)
    if _merges_roundings(subgraph, stored, observed):
        return RoundingRule(profile, relevant, merged=True)
    # Vector kernels often leave the last few channels to a scalar loop with another rule.
    rows = (-1, observed.shape[-1] if observed.ndim else 1)
    wrong = ~np.reshape(equal, rows).all(axis=0)
    for other, same in tried if equal.size > _FEWEST_ROWS * wrong.size else ():
        if np.reshape(same, rows)[:, wrong].all():
            return RoundingRule(profile, relevant, remainder=other)
    return RoundingRule(profile, relevant, exact=False)
