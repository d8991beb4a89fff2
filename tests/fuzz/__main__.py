"""Feeds damaged files to samebits. Each must run or raise a SamebitsError, within the caps.

A file that loads is run on hostile inputs. A sample of those is compiled too, and must give the
same bits without touching the guard pages around its tensors.
"""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import math
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import samebits
from samebits.backends.native import host_isas
from samebits.codegen.cpu.isa import DSP, MVE
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.micro.target import MicroTarget
from samebits.codegen.operators.plain import multiply_adds
from samebits.errors import OUT_OF_MEMORY, CheckError
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.refusals import NeedsSessionError
from samebits.inputs.files import random_inputs
from samebits.ir import Graph, interpret
from samebits.ir.regions import all_nodes
from samebits.loader import Source
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.runners.runtime import import_runtime
from samebits.tosa import WhileLoop, without_checks
from tests.fuzz.dumps import DUMPS
from tests.fuzz.kind import ModelKind
from tests.fuzz.onnx_files import ONNX
from tests.fuzz.pt2_files import PT2
from tests.fuzz.stablehlo_files import BYTECODE, STABLEHLO
from tests.fuzz.tflite_files import TFLITE
from tests.fuzz.tosa_files import TOSA, TOSA_TEXT
from tests.support.guarded import GuardedProgram, exit_code_of, hostile_values, joined

KINDS = {
    kind.name: kind for kind in (ONNX, TFLITE, TOSA, TOSA_TEXT, PT2, STABLEHLO, BYTECODE, DUMPS)
}
MEMORY = 1 << 30  # bytes
CPU_SECONDS = 20
LOOK_SECONDS = 0.2
MUCH_WORK = 2_000_000  # elements and multiply-adds
SMALL = 1 << 16  # elements
BATCH = 25  # programs that share one run of the C compiler


class Interrupted(BaseException):
    pass


def asks_for_long(graph):
    nodes = list(all_nodes(graph))
    work = sum(multiply_adds(node) + node.outputs[0].type.size for node in nodes)
    return work > MUCH_WORK or any(isinstance(node.op, WhileLoop) for node in nodes)


@contextlib.contextmanager
def time_limit():
    """Damage may leave a sound model that is huge or endless. Its run is stopped, as by Ctrl-C."""
    deadline = time.process_time() + CPU_SECONDS

    def look(_, frame):
        for outer, _ in traceback.walk_stack(frame):
            if outer.f_code is interpret.__code__ and asks_for_long(outer.f_locals["graph"]):
                raise Interrupted
        if time.process_time() > deadline:
            raise TimeoutError(f"still busy after {CPU_SECONDS} s")

    signal.signal(signal.SIGPROF, look)
    signal.setitimer(signal.ITIMER_PROF, LOOK_SECONDS, LOOK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def inputs_for(declared, rng):
    inputs = {}
    for info in declared:
        shape = [2 if isinstance(size, str) else size for size in info.shape or ()]
        if 0 < math.prod(shape) <= SMALL and min(shape, default=1) > 0:
            inputs[info.name] = hostile_values(shape, info.dtype, rng)
        else:
            try:
                inputs[info.name] = np.broadcast_to(np.ones((), info.dtype), shape)
            except ValueError:  # NumPy has no such shape, so nobody could pass it
                inputs[info.name] = np.ones((), info.dtype)
    return inputs


def run(number, content):
    session = samebits.Session(content, backend="reference")
    inputs = inputs_for(session.inputs, np.random.default_rng(number))
    with contextlib.suppress(CheckError):
        session.run(inputs)
    return inputs


def causes(error):
    while error := error.__context__:
        yield error


def run_in_onnx_runtime(content):
    with contextlib.suppress(Exception):
        OnnxRuntime(content).run(random_inputs(Source(content).model.inputs))
        os._exit(0)
    os._exit(1)


def hidden_by(refusal, kind, content):
    """The exception that a reader caught and blamed on a model which ONNX Runtime can run.

    That is worth a look but is no proof, since ONNX Runtime runs some invalid models too.
    """
    caught = [x for x in causes(refusal) if not isinstance(x, samebits.SamebitsError | MemoryError)]
    if kind is ONNX and caught and str(caught[0]) in str(refusal):
        if exit_code_of(run_in_onnx_runtime, content, seconds=5) == 0:
            return caught[0]
    return None


@dataclass
class Survivor:
    number: int
    graph: Graph
    arguments: list
    results: list


def survivor(number, content, inputs):
    """What compiling the model should give, unless it is too large to be worth the time."""
    source, frozen = Source(content), {}
    while True:
        try:
            graph = source.recipe({name: x.shape for name, x in inputs.items()}, frozen).lower()
            break
        except NeedsValuesError as needed:
            frozen |= {name: inputs[name] for name in needed.names}
        except NeedsSessionError:  # it ran in stages, and has no single graph
            return None
    sizes = [x.type.size for node in all_nodes(graph) for x in node.inputs + node.outputs]
    if not 0 < len(sizes) < 1000 or max(sizes) > SMALL:
        return None
    arguments = [inputs[name] for name in graph.inputs] + [x.initial for x in graph.states]
    with contextlib.suppress(CheckError):
        return Survivor(number, graph, arguments, interpret(graph, arguments))
    graph = without_checks(graph)  # the kernels behind a check must be safe without it
    return Survivor(number, graph, arguments, interpret(graph, arguments))


def faults_when_compiled(batch, target):
    arguments = [x for member in batch for x in member.arguments]
    results = [y for member in batch for y in member.results]
    try:
        program = GuardedProgram(joined([member.graph for member in batch]), target)
        fault = program.fault(arguments, results)
    except Exception as error:
        fault = f"{place_of(error)}: {error}"
    if fault is None or len(batch) == 1:
        return [(batch[0].number, fault)] if fault else []
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    found = [fault for half in halves for fault in faults_when_compiled(half, target)]
    return found or [(batch[0].number, f"{fault}, with the next {len(batch) - 1} compiled cases")]


def place_of(error):
    package = str(Path(samebits.__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([frame for frame in frames if frame.filename.startswith(package)] or frames)[-1]
    return (
        f"{type(error).__name__} at {frame.filename.removeprefix(package + os.sep)}:{frame.lineno}"
    )


class Campaign:
    def __init__(self, kinds, compile_every, keep):
        self.kinds, self.compile_every, self.keep = kinds, compile_every, keep
        self.tally, self.failures = collections.Counter(), collections.defaultdict(list)
        self.batch = []
        self.targets = [*map(CpuTarget, host_isas()[::-1]), MicroTarget(DSP), MicroTarget(MVE)]
        self.turns = itertools.cycle(
            [x for other in self.targets[1:] for x in (self.targets[0], other)]
        )

    def case(self, number):
        """The kind, the family of the original, and the damaged file, from the number alone."""
        rng = random.Random(number)
        (kind,) = rng.choices(self.kinds, weights=[kind.share for kind in self.kinds])
        family = rng.choice(list(kind.families))
        return kind, family, kind.damage(rng.choice(kind.families[family])(), rng)

    def fail(self, number, symptom, detail=""):
        if symptom not in self.failures:
            kind, family, content = self.case(number)
            print(f"case {number} ({kind.name}, {family}): {symptom}: {detail!s:.200}", flush=True)
            if self.keep:
                kind.save(content, self.keep / f"{number}.{kind.name}")
        self.failures[symptom].append(number)

    def run_model(self, number, content):
        inputs = run(number, content)
        if number % self.compile_every == 0:
            self.batch += filter(None, [survivor(number, content, inputs)])

    def attempt(self, number):
        kind, _, content = self.case(number)
        try:
            with time_limit():
                if isinstance(kind, ModelKind):
                    self.run_model(number, content)
                else:
                    kind.use(content)
            self.tally["ran"] += 1
        except Interrupted:
            self.tally["were stopped in a long run"] += 1
        except samebits.SamebitsError as refusal:
            self.tally[
                "ran out of memory" if str(refusal) == OUT_OF_MEMORY else "were refused"
            ] += 1
            if hidden := hidden_by(refusal, kind, content):
                print(f"doubtful: case {number} was refused for {place_of(hidden)}", flush=True)
        except Exception as error:
            self.fail(number, place_of(error), error)
        if len(self.batch) == BATCH:
            self.compile(next(self.turns))

    def compile(self, *targets):
        for target in targets if self.batch else ():
            for number, fault in faults_when_compiled(self.batch, target):
                self.fail(number, f"compiled for {target.isa.name}, case {number}", fault)
        self.tally["also ran compiled"] += len(self.batch)
        self.batch = []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--compile-every", type=int, default=20, metavar="N")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the files that fail")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    import_runtime("onnxruntime")
    alone = options.cases == 1
    kinds = [KINDS[name] for name in options.kinds]
    campaign = Campaign(kinds, 1 if alone else options.compile_every, options.keep)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    for number in range(options.first, options.first + options.cases):
        campaign.attempt(number)
    campaign.compile(*campaign.targets[: None if alone else 1])
    failed = sum(map(len, campaign.failures.values()))
    counts = ", ".join(f"{count} {outcome}" for outcome, count in campaign.tally.items())
    print(f"Of {options.cases} cases, {counts}, and {failed} failed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
