"""A language model against llama.cpp and onnxruntime-genai, in alternating rounds.

For each precision P, the folder holds smol_P/ from onnxruntime-genai's builder, and smol_P.gguf.
docs/generating.md says how to make them.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks.tables import Table
from samebits import LanguageModel

PROMPT, DECODED, LONG = 128, 32, 2048
TOKENS = np.random.default_rng(0).integers(1000, 20000, LONG).tolist()
# A bfloat16 checkpoint exported as float32 takes samebits half the bytes. "full" is that file with
# the lowest bit of every weight set, which makes no difference to the others.
PRECISIONS = "int4", "int8", "fp32", "fp32-full"
PARTS = "speed", "context", "start"
SETTLE = 0.1  # seconds, in which the last runtime's threads stop spinning

# Runs the command, and prints the moment of its first output and its peak memory instead.
WATCHED = """
import re, sys, time
from samebits.cli import main
class Watch:
    first = None
    def __getattr__(self, name): return getattr(sys.__stdout__, name)
    def write(self, text): self.first = self.first or time.time()
sys.stdout = watch = Watch()
try:
    main(sys.argv[1:])
finally:
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(watch.first, int(peak) << 10, file=sys.__stdout__)
"""


@dataclass(frozen=True)
class Files:
    folder: Path
    gguf: Path

    @property
    def decoder(self) -> dict:
        return json.loads((self.folder / "genai_config.json").read_text())["model"]["decoder"]

    def cache_bytes(self, tokens: int) -> int:
        sizes = (self.decoder[x] for x in ("num_hidden_layers", "num_key_value_heads", "head_size"))
        return 2 * 4 * tokens * int(np.prod(list(sizes)))

    def product_bytes(self) -> int:
        """The weights that every token reads. It reads one row of an embedding that is not tied."""
        graph = onnx.load(self.folder / "model.onnx", load_external_data=False).graph
        operands = {x for node in graph.node if "MatMul" in node.op_type for x in node.input}
        places = (x for w in graph.initializer if w.name in operands for x in w.external_data)
        return sum(int(x.value) for x in places if x.key == "length")


def files_of(folder: Path, precision: str, temporary: Path) -> Files:
    name = f"smol_{precision.removesuffix('-full')}"
    files = Files(folder / name, folder / f"{name}.gguf")
    if missing := [str(path) for path in (files.folder, files.gguf) if not path.exists()]:
        sys.exit(f"cannot find {' or '.join(missing)}. See docs/generating.md.")
    if not precision.endswith("-full"):
        return files
    copy = shutil.copytree(files.folder, temporary / precision)
    weights = np.memmap(copy / "model.onnx.data", np.uint32)
    np.bitwise_or(weights, 1, out=weights, where=weights << 1 != 0)  # zeros would be denormals
    weights.flush()
    return Files(copy, files.gguf)


class Samebits:
    def __init__(self, files: Files, threads: int):
        self.model = LanguageModel(files.folder, threads=threads)

    def held_bytes(self) -> int:
        executable = self.model._session.plan.last_run
        return executable.entry.weights.nbytes + executable._shared.memory.nbytes

    def start(self, tokens: list[int]) -> None:
        self.model.reset()
        self.next = int(self.model.read(tokens)[-1].argmax())

    def step(self) -> None:
        self.next = int(self.model.read([self.next])[-1].argmax())


class Genai:
    def __init__(self, files: Files, threads: int):
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        options = {"decoder": {"session_options": {"intra_op_num_threads": threads}}}
        (config := genai.Config(str(files.folder))).overlay(json.dumps({"model": options}))
        self.genai, self.model = genai, genai.Model(config)

    def prepare(self, length: int) -> None:
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=length, min_length=length)
        self.generator = self.genai.Generator(self.model, parameters)

    def start(self, tokens: list[int]) -> None:
        self.generator.append_tokens(np.int32(tokens))
        self.generator.generate_next_token()  # chooses from the prompt's logits, and runs nothing

    def step(self) -> None:
        self.generator.generate_next_token()


def rates(runtime: Samebits | Genai, depth: int) -> tuple[float, float]:
    """Tokens a second, for a prompt of `depth` tokens, and for greedy decoding after it."""
    if isinstance(runtime, Genai):
        runtime.prepare(depth + DECODED + 2)
    time.sleep(SETTLE)
    began = time.perf_counter()
    runtime.start(TOKENS[:depth])
    read = time.perf_counter()
    for _ in range(DECODED):
        runtime.step()
    return depth / (read - began), DECODED / (time.perf_counter() - read)


def llama_rate(program: Path, files: Files, threads: int, *test: object) -> list[float]:
    """For each test, the better rate of its two kinds of attention. It warms up by itself."""
    time.sleep(SETTLE)
    command = program, "-m", files.gguf, "-t", threads, "-r", 1, "-fa", "on,off", "-o", "json"
    output = subprocess.check_output(list(map(str, (*command, *test))), stderr=subprocess.DEVNULL)
    best: dict[int, float] = {}
    for result in json.loads(output):
        best[result["n_gen"]] = max(best.get(result["n_gen"], 0), result["avg_ts"])
    return [best[count] for count in sorted(best)]


@functools.cache
def bandwidth(threads: int) -> float:
    """Bytes a second, at best, when each thread finds the maximum of its own 256 MB."""
    blocks, seconds = [np.ones(1 << 26, np.int32) for _ in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            began = time.perf_counter()
            list(pool.map(np.max, blocks))
            seconds.append(time.perf_counter() - began)
    return sum(x.nbytes for x in blocks) / min(seconds)


def compare(
    table: Table, name: str, files: Files, threads: int, arguments: argparse.Namespace
) -> None:
    ours, genai = runtimes = Samebits(files, threads), Genai(files, threads)
    llama = functools.partial(llama_rate, arguments.llama_bench, files, threads)
    for runtime in runtimes:
        rates(runtime, 2)
    weights = min(ours.held_bytes(), files.product_bytes())

    def row(test: str, rounds: list[tuple[float, ...]], depth: int | None) -> None:
        own, *peers = map(statistics.median, zip(*rounds))
        cells = [f"{own:.0f}", *(f"{peer:.0f} ({own / peer:.2f}×)" for peer in peers), ""]
        if depth is not None:
            read = weights + files.cache_bytes(depth + DECODED // 2)
            cells[-1] = f"{own * read / bandwidth(threads):.0%}"
        table.row(name, threads, test, *cells)

    if "speed" in arguments.parts:
        prompts, steps = [], []
        for _ in range(arguments.rounds):
            prompt, step = llama("-p", PROMPT, "-n", DECODED)
            prompts.append((rates(ours, PROMPT)[0], prompt, rates(genai, PROMPT)[0]))
            steps.append((rates(ours, 1)[1], step, rates(genai, 1)[1]))
        row("Decoding", steps, 1)
        row(f"Prompt of {PROMPT}", prompts, None)
    if "context" in arguments.parts and name == arguments.precisions[0]:
        test = "-p", 0, "-n", DECODED, "-d", LONG
        steps = [
            (rates(ours, LONG)[1], *llama(*test), rates(genai, LONG)[1])
            for _ in range(min(arguments.rounds, 3))
        ]
        row(f"Decoding after {LONG:,}", steps, LONG)


def start(table: Table, name: str, files: Files, threads: int, cache: Path) -> None:
    """From the start of the command's process to its first text. The first run has to compile."""
    command = [sys.executable, "-c", WATCHED, "generate", files.folder, "--threads", str(threads)]
    command += "--prompt", "Why is the sky blue?", "--max-tokens", str(DECODED)

    def run() -> tuple[float, int]:
        began, environment = time.time(), os.environ | {"SAMEBITS_CACHE": str(cache)}
        output = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
        first, peak = output.split()
        return float(first) - began, int(peak)

    cold, warm = run(), map(statistics.median, zip(*(run() for _ in range(3))))
    size = sum(path.stat().st_size for path in files.folder.glob("model.onnx*"))
    cells = [name, f"{size / 1e6:.0f} MB"]
    for seconds, peak in (cold, warm):
        cells += f"{seconds:.2f} s", f"{peak / 1e6:.0f} MB"
    table.row(*cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's program of that name")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5, help="at most 3 for the long context")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        models = {x: files_of(arguments.folder, x, Path(temporary)) for x in arguments.precisions}
        if "start" in arguments.parts:
            starts = ">First text, empty cache", ">Peak", ">From the cache", ">Peak"
            table = Table("Weights", ">File", *starts)
            for name, files in models.items():
                start(table, name, files, max(arguments.threads), Path(temporary, f"cache-{name}"))
            print()
        if {"speed", "context"} & {*arguments.parts}:
            runtimes = ">samebits", ">llama.cpp", ">genai"
            table = Table("Weights", ">Threads", "Tokens a second", *runtimes, ">Bandwidth")
            for name, files in models.items():
                for threads in arguments.threads:
                    compare(table, name, files, threads, arguments)
            speeds = (f"{bandwidth(n) / 1e9:.1f} GB/s on {n}" for n in arguments.threads)
            print(f"\nThreads read memory at {', '.join(speeds)}.")


if __name__ == "__main__":
    main()
