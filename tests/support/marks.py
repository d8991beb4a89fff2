"""Which cases `make test` leaves out, and which are skipped for lack of a program."""

import pytest


def slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(quick, values):
    """Parameters for all of `values`, of which `make test` runs only those in `quick`."""
    return [x if x in quick else slow_case(x) for x in values]


def skip_if_missing(program):
    """`program` is what is not installed, or else None."""
    if program:
        pytest.skip(f"{program} is not installed")
