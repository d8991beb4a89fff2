"""The processors on which libraries are run, most of them emulated."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from samebits.backends.toolchain.zig import EXACT_FLAGS, lasting_cache, zig
from samebits.tools.compile import android
from samebits.tools.compile.binaries import Toolchain
from samebits.tools.compile.platforms import platform_named
from samebits.tools.compile.text import embedded

PROGRAMS = Path(__file__).with_name("programs")
_TIMEOUT = 3000


@dataclass(frozen=True)
class Machine:
    """`isa` is what a library must choose here. `tick` is the instructions in a timer's tick.

    With a `compiler`, that builds the library's sources, as a user of another toolchain does.
    """

    name: str
    target: str
    command: tuple[str, ...] = ()
    isa: str | None = None
    tick: float = 0
    compiler: tuple[str, ...] = ()
    linker_script: Path | None = None  # in place of the example's

    @property
    def platform(self):
        """Another compiler gets only the kernels that run here."""
        found = platform_named(self.target)
        if self.compiler and self.isa:
            return replace(found, isas=tuple(isa for isa in found.isas if isa.name == self.isa))
        return found

    @property
    def missing(self):
        """What must be installed first, if anything."""
        for program in (*self.command[:1], *self.compiler[:1]):
            if not shutil.which(program):
                return program
        return next((x for x in self.command if x.startswith("/") and not Path(x).exists()), None)


def _user(architecture, cpu):
    return f"qemu-{architecture}", "-L", f"/usr/{architecture}-linux-gnu", "-cpu", cpu


def _board(name):
    quiet = "-nographic", "-monitor", "none", "-serial", "none", "-nic", "none"
    console = "-chardev", "stdio,id=out", "-semihosting-config", "enable=on,chardev=out"
    return "qemu-system-arm", "-M", name, *quiet, *console, "-icount", "shift=0", "-kernel"


_A53 = _user("aarch64", "cortex-a53")
_DDR = PROGRAMS / "an547.ld"
_GCC_WITH_VNNI = "gcc", "-march=x86-64-v4", "-mavx512vnni"
MACHINES = {
    machine.name: machine
    for machine in (
        Machine("host", "host"),
        Machine("nehalem", "linux-x86_64", ("qemu-x86_64", "-cpu", "Nehalem"), "generic"),
        Machine("cortex-a53", "linux-arm64", _A53, "neon"),
        Machine("cortex-a76", "linux-arm64", _user("aarch64", "cortex-a76"), "dotprod"),
        Machine("i8mm", "linux-arm64", _user("aarch64", "max,pauth=off"), "i8mm"),
        Machine("android-arm64", "android-arm64", _user("aarch64", "max,pauth=off"), "i8mm"),
        Machine("android-x86_64", "android-x86_64", ("qemu-x86_64", "-cpu", "Haswell"), "avx2"),
        Machine("riscv64", "riscv64", _user("riscv64", "rv64")),
        Machine("hexagon", "hexagon", ("qemu-hexagon",)),
        Machine("wasm", "wasm", ("node",)),
        Machine("cortex-m4", "cortex-m4", _board("mps2-an386"), tick=40),
        Machine("cortex-m55", "cortex-m55", _board("mps3-an547"), tick=31.25, linker_script=_DDR),
        Machine("wine", "windows-x86_64", ("wine",)),
        Machine("gcc", "c", compiler=("gcc",)),
        Machine("clang", "c", compiler=("clang",)),
        Machine("clang-15", "c", compiler=("clang-15",)),
        Machine("clang-19", "c", compiler=("clang-19",)),
        Machine("gcc-avx2", "linux-x86_64", (), "avx2", compiler=("gcc", "-march=x86-64-v3")),
        Machine("clang-avx2", "linux-x86_64", (), "avx2", compiler=("clang", "-march=x86-64-v3")),
        Machine("gcc-avx512vnni", "linux-x86_64", (), "avx512vnni", compiler=_GCC_WITH_VNNI),
        Machine("gcc-arm64", "linux-arm64", _A53, "neon", compiler=("aarch64-linux-gnu-gcc",)),
    )
}
# Wine is large, and zig takes minutes to build the C library of a Windows program.
USUAL = [name for name, machine in MACHINES.items() if name != "wine" and not machine.compiler]


def usual_machines(target):
    return [MACHINES[name] for name in USUAL if MACHINES[name].target == target]


def sharing_a_library(machines):
    """The machines in lists, each of which needs one build."""
    lists = {}
    for machine in machines:
        lists.setdefault((machine.platform, bool(machine.compiler)), []).append(machine)
    return list(lists.values())


def platform_for(machines):
    """Their platform, without the instruction sets that are newer than any of them runs."""
    platform, wanted = machines[0].platform, {machine.isa for machine in machines}
    if None in wanted:
        return platform
    return platform.up_to([isa.name for isa in platform.isas if isa.name in wanted][-1])


@dataclass
class Result:
    """What one model did. Only a microcontroller measures instructions and stack."""

    outputs: list[np.ndarray]
    passed_self_test: bool
    instructions: int = 0
    stack: int = 0


def execute(*command, check=True, **options):
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT,
        **options,
    )
    said = done.stdout + done.stderr
    assert done.returncode == 0 or not check, f"{command[0]} gave {done.returncode}:\n{said}"
    return done.stdout


def run_on(machine, folder, models, inputs, work, self_test=True):
    """A result for each of the models of the library in `folder`, given a list of arrays each."""
    platform = machine.platform
    if platform.has_libc:
        return _run_example(machine, platform, folder, models, inputs, work, self_test)
    given = b"".join(x.tobytes() for arrays in inputs for x in arrays)
    if platform.system == "wasm":
        (work / "given").write_bytes(given)
        (module,) = folder.glob("lib/*.wasm")
        arguments = PROGRAMS / "run.mjs", folder / "lib/samebits.mjs", module, work / "given"
    else:
        arguments = [_link_bare(machine, folder, given, work)]
    results = []
    for model, line in zip(models, execute(*machine.command, *arguments).splitlines(), strict=True):
        ticks, outputs, status, stack = line.split(" ")
        arrays = _arrays(model, bytes.fromhex(outputs))
        instructions = round(int(ticks, 16) * machine.tick)
        results.append(Result(arrays, int(status, 16) == 0, instructions, int(stack, 16)))
    return results


def run_at_sizes(machine, folder, runs, output_count, work, self_test=False):
    """For each list of arrays, the bytes of each output of a model that has ranges."""
    if machine.platform.system == "wasm":
        wrapper = PROGRAMS / "run_at_sizes.mjs", folder / "lib/samebits.mjs"
        command, environment = (*wrapper, *folder.glob("lib/*.wasm")), None
    else:
        example, environment = linux_example(machine.platform, folder, work)
        command = example, "--threads", 2
    if self_test:
        execute(*machine.command, *command, env=environment)
    for arrays in runs:
        paths = [work / f"tensor{at}" for at in range(len(arrays) + output_count)]
        for path, x in zip(paths, arrays):
            path.write_bytes(x.tobytes())
        shapes = (word for x in arrays for word in ("--shape", "x".join(map(str, x.shape))))
        said = execute(*machine.command, *command, *shapes, *paths, env=environment)
        assert not machine.isa or said.split()[-1] == machine.isa, said
        yield [path.read_bytes() for path in paths[len(arrays) :]]


def _arrays(model, data):
    arrays, start = [], 0
    for info in model.outputs:
        count = int(np.prod(info.shape))
        arrays.append(np.frombuffer(data, info.dtype, count, start).reshape(info.shape))
        start += arrays[-1].nbytes
    assert start == len(data)
    return arrays


def _link_bare(machine, folder, given, work):
    platform = machine.platform
    for path, content in embedded("given", [memoryview(given)]).items():
        (work / Path(path).name).write_bytes(content.encode() if type(content) is str else given)
    tools, program = Toolchain(platform, folder, work), work / "program.elf"
    sources, (archive,) = [PROGRAMS / "bare.c", work / "given.c"], folder.glob("lib/*.a")
    if platform.system == "cortex-m":
        objects = tools.compile([*sources, folder / "examples/mps2.c"])
        script = machine.linker_script or folder / "examples/mps2.ld"
        tools.link([*objects, archive, f"-Wl,-T,{script}", "-Wl,-e,reset"], program)
    else:
        objects = tools.compile([*sources, PROGRAMS / "hexagon.c"])
        tools.link([*objects, archive, "-static"], program)
    return program


def _run_example(machine, platform, folder, models, inputs, work, self_test):
    """Through the shared library, with the example program that comes with it."""
    build = _windows_example if platform.system == "windows" else linux_example
    if machine.compiler:
        build = partial(_example_from_sources, machine.compiler)
    example, environment = build(platform, folder, work)
    results = []
    for model, arrays in zip(models, inputs, strict=True):
        paths = [work / f"tensor{at}" for at in range(len(arrays) + len(model.outputs))]
        for path, x in zip(paths, arrays):
            path.write_bytes(x.tobytes())
        command = (
            *machine.command,
            example,
            "--threads",
            1 + platform.has_threads,
            "--model",
            model.name,
        )
        said = execute(*command, *paths, env=environment)
        assert machine.isa in (None, said.split()[-1]), said
        outputs = _arrays(model, b"".join(path.read_bytes() for path in paths[len(arrays) :]))
        passed = self_test and "same bits" in execute(*command, check=False, env=environment)
        results.append(Result(outputs, passed))
    return results


def _example_from_sources(compiler, platform, folder, work):
    sources = f"-I{folder}/include", folder / "examples/main.c", *folder.glob("src/*.c")
    execute(*compiler, *EXACT_FLAGS, "-w", *sources, "-lm", "-pthread", "-o", work / "example")
    return work / "example", None


def _windows_example(platform, folder, work):
    (library,), example = folder.glob("lib/*.dll"), work / "example.exe"
    sources = f"-I{folder}/include", folder / "examples/main.c", library.with_suffix(".lib")
    zig(["cc", *platform.flags, "-O2", "-s", *sources, "-o", example], work, lasting_cache())
    shutil.copy(library, work)
    return example, {"WINEPREFIX": str(work / "prefix"), "WINEDEBUG": "-all"} | os.environ


def linux_example(platform, folder, work, source=None):
    (library,), example = folder.glob("lib/*.so"), work / "example"
    architecture = platform.triple.partition("-")[0]
    triple = f"{architecture}-linux-gnu.2.17" if platform.system == "android" else platform.triple
    # With a library's own triple and flags, zig reuses the support libraries that it built for it.
    cc = "cc", "-target", triple, "-O2", "-fPIC", "-s", "-Wl,--allow-shlib-undefined"
    sources = f"-I{folder}/include", source or folder / "examples/main.c", library
    zig([*cc, *sources, "-o", example], work, lasting_cache())
    if platform.system == "android":
        _imitate_android(architecture, cc, work)
    return example, os.environ | {"LD_LIBRARY_PATH": f"{library.parent}:{work}"}


def _imitate_android(architecture, cc, work):
    """glibc under bionic's file names. This shows nothing about Android's own loader."""
    homes = f"/usr/{architecture}-linux-gnu/lib", f"/usr/lib/{architecture}-linux-gnu"
    home = next(Path(x) for x in homes if Path(x, "libc.so.6").exists())
    for name, version in ("libc.so", 6), ("libm.so", 6), ("libdl.so", 2):
        (work / name).symlink_to(home / f"{name}.{version}")
    (work / "log.c").write_text(android.stub_source("log"))
    zig([*cc, "-shared", work / "log.c", "-o", work / "liblog.so"], work, lasting_cache())
