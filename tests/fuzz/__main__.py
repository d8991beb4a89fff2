"""Feeds damaged files to samebits. Each must run or raise a SamebitsError, within the caps."""

import argparse
import collections
import math
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import samebits
from samebits.inputs.files import random_inputs
from tests.fuzz.cases import FORMATS, ORIGINALS, case, original

MEMORY = 3 << 30
CPU_SECONDS = 20
LARGEST_INPUT = 1 << 16  # elements; a model that asks for more is only loaded


class HangError(BaseException):
    pass


def hang(*_):
    raise HangError


def attempt(content, backend):
    session = samebits.Session(content, backend=backend, threads=1)
    if all(math.prod(x.static_shape or [np.inf]) <= LARGEST_INPUT for x in session.inputs):
        session.run(random_inputs(session.inputs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--compile-every", type=int, default=200, help="use the cpu back end too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for kind in FORMATS:
        for seed in range(ORIGINALS):
            original(kind, seed)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, hang)

    tally, failures = collections.Counter(), collections.defaultdict(list)
    for number in range(arguments.first, arguments.first + arguments.cases):
        content = case(number)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            attempt(content, "reference")
            tally["ran"] += 1
            if tally["ran"] % arguments.compile_every == 0:
                attempt(content, "cpu")
        except samebits.SamebitsError:
            tally["refused"] += 1
        except (Exception, HangError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if "samebits" in frame.filename][-1]
            where = (
                f"{type(error).__name__} at {Path(*Path(place.filename).parts[-2:])}:{place.lineno}"
            )
            if where not in failures:
                print(f"case {number}: {where}: {str(error)[:120]}", flush=True)
            failures[where].append(number)
        signal.setitimer(signal.ITIMER_PROF, 0)
    failed = sum(map(len, failures.values()))
    print(f"{tally['ran']} ran, {tally['refused']} were refused, and {failed} failed otherwise")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
