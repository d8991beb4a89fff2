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
    failed = 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        (arguments.resume or Path(scratch, "passed")).open("a+", buffering=1) as record,
        ProcessPoolExecutor(arguments.jobs) as pool,
    ):
        os.environ["SAMEBITS_CACHE"] = scratch
        record.seek(0)
        passed = set(record.read().split())
        pending = sorted((test for test in tests if test.name not in passed), key=size)
        batches = [pending[at : at + BATCH] for at in range(0, len(pending), BATCH)]
        for batch, found in zip(
            batches, pool.map(partial(failures, backend=arguments.backend), batches)
        ):
            record.writelines(f"{test.name}\n" for test in batch if test not in found)
            for test, reason in found.items():
                print(f"{test.name}: {reason}", flush=True)
            failed += len(found)
    invalid = sum(describe(test)["expected_failure"] for test in tests)
    print(f"{arguments.backend}: {len(tests) - failed} of {len(tests)} pass ({invalid} ERROR_IF)")
    return int(failed > 0 or not tests)


def size(test):
    return sum(file.stat().st_size for file in test.rglob("*.*"))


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
    command.add_argument("--resume", type=Path, help="a file of the tests that have passed so far")
    command.set_defaults(action=run)
    arguments = parser.parse_args()
    return arguments.action(arguments)


if __name__ == "__main__":
    sys.exit(main())
