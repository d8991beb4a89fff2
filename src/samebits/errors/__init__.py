"""The exceptions and warnings of samebits. `advice` builds the next step that a message names."""

from typing import NamedTuple

OUT_OF_MEMORY = "there is not enough memory for this model. Try smaller inputs."


class SamebitsError(Exception):
    """Base of every error that samebits raises on purpose."""


class InvalidModelError(SamebitsError):
    """The file is damaged, or the model breaks a rule of its format."""


class UnsupportedError(SamebitsError):
    """The model is valid, but uses something that samebits cannot run exactly."""


class TooLargeError(UnsupportedError):
    """A tensor passes samebits's limit on the number of elements."""


class InputError(SamebitsError):
    """An argument or an input tensor does not fit the model."""


class StateLostError(InputError):
    """A model cannot keep its state when its inputs change shape. The argument says why."""

    def __str__(self) -> str:
        return (
            f"the model's state cannot carry over to inputs of these shapes, since {self.args[0]}. "
            "Keep the shapes the same, or call reset() first."
        )


class SizeLimitError(InputError):
    """Sizes that the model leaves free are so large that a tensor passes samebits's limit."""


class SizesError(InvalidModelError, InputError):
    """The model breaks a rule for inputs of these sizes. They are wrong, or else the model is."""


class Requirement(NamedTuple):
    """A source `node` takes integers from `low` to `high` but `excluded`: in words, `rule`."""

    node: str
    rule: str
    low: int
    high: int
    excluded: int | None = None


class CheckError(InputError):
    """A run stopped because `value` reached a node that does not take it."""

    def __init__(self, requirement: Requirement, value: int):
        super().__init__(requirement, value)
        self.requirement, self.value = requirement, value
        self.finding = f"node {requirement.node!r} got {value}, but {requirement.rule}."

    def __str__(self) -> str:
        return f"{self.finding} Correct the input that this value comes from."


class ConstantCheckError(InvalidModelError, InputError):
    """A value that is known before any run fails a check. The model or an input is wrong."""


class BackendError(SamebitsError):
    """A compiler, a device or an outside runtime failed, or memory ran out."""


class SamebitsWarning(UserWarning):
    """The model runs, but probably does not mean what its author intended."""


def require(condition: object, rule: str) -> None:
    """Refuse the model as invalid unless `condition` holds."""
    if not condition:
        raise InvalidModelError(rule)


def support(condition: object, feature: str) -> None:
    """Refuse `feature` as unsupported unless `condition` holds."""
    if not condition:
        raise UnsupportedError(feature)
