"""Generate Arm's TOSA 1.0 conformance tests, or run them on a back end."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.conformance.judge import describe
from tests.conformance.run import BATCH, failures, sample


def run(arguments):
    tests = sorted(file.parent for file in arguments.directory.glob("*/*/desc.json"))
    tests = [test for test in tests if test.name.startswith(tuple(arguments.ops or [""]))]
    if arguments.sample:
        tests = sample(tests, arguments.sample, arguments.seed)
    batches = [tests[at : at + BATCH] for at in range(0, len(tests), BATCH)]
    failed = 0
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(arguments.jobs) as pool:
        os.environ["SAMEBITS_CACHE"] = cache
        for lines in pool.map(partial(failures, backend=arguments.backend), batches):
            print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
            failed += len(lines)
    invalid = sum(describe(test)["expected_failure"] for test in tests)
    print(
        f"{arguments.backend}: {len(tests) - failed} of {len(tests)} pass ({invalid} are ERROR_IF)"
    )
    return int(failed > 0 or not tests)


def generate(arguments):
    from tests.conformance.generate import generate

    generate(arguments.directory.resolve(), arguments.seed, arguments.per_op, arguments.ops)


def main():
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("directory", type=Path)
    shared.add_argument("--seed", type=int, default=1)
    shared.add_argument("--ops", nargs="+", help="lower-case operator names, or 'variable'")
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("generate", parents=[shared])
    command.add_argument("--per-op", type=int, default=0, help="for each profile; 0 takes all")
    command.set_defaults(action=generate)
    command = commands.add_parser("run", parents=[shared])
    command.add_argument("--backend", default="reference")
    command.add_argument("--sample", type=int, help="run only this many valid tests")
    command.add_argument("--jobs", type=int, help="processes; one for each core by default")
    command.set_defaults(action=run)
    arguments = parser.parse_args()
    return arguments.action(arguments)


if __name__ == "__main__":
    sys.exit(main())
