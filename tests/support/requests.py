"""A library's models, asked for in the command line's words."""

from samebits.cli.parsing import parse_constants, parse_ranged_shapes, parse_state
from samebits.loader import Source
from samebits.tools.compile import requests


def requested_models(
    paths, shapes=(), constants=(), *, trace=False, state=(), signatures=(), floats=None
):
    sources = [Source(path, floats=floats) for path in paths]
    options = parse_ranged_shapes(shapes), parse_constants(constants), parse_state(state)
    return requests.requested_models(sources, *options, signatures, trace)
