"""A library stores each tensor of weights once, and makes its other layouts at start-up."""

import subprocess

import numpy as np
import pytest

from samebits import runtime, tosa
from samebits.codegen.constants import packing
from samebits.codegen.constants.packing import Packing
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.memory import REPACKED
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.source import DeviceProgram
from samebits.codegen.program import build_program
from samebits.ir import DType, Graph, TensorType, Value, constant
from samebits.tools.compile import repacking
from samebits.tools.compile.package import write_package
from samebits.tools.compile.platforms import platform_named
from samebits.tools.compile.repacking import Stored, copies
from samebits.tools.compile.sources import library_sources
from samebits.tools.compile.text import embedded, render
from samebits.tools.compile.weights import LibraryWeights
from tests.support.marks import skip_if_missing
from tests.support.packed_products import PackedProducts
from tests.tools.compile.building import MEMORY_SANITIZERS, STRICT, tool
from tests.tools.compile.machines import MACHINES, PROGRAMS, execute, linux_example
from tests.tools.compile.samples import Sample


class Layers(PackedProducts):
    """One layer for each kind of layout. No count of channels fills whole vectors."""

    def __init__(self, scale=1):
        super().__init__()
        rng, n = self.rng, 75 * scale

        def integers(*shape, most=127):
            return rng.integers(-most, most, shape, np.int8)

        def floats(*shape):
            return rng.standard_normal(shape, np.float32)

        halves = (floats(n, 1, 1, 300) * 1e-4).astype(np.float16).astype(np.float32)  # denormal
        table = (floats(1, n, 260).view(np.uint32) & 0xFFFF0000).view(np.float32)
        self.outputs = [
            self.convolution(floats(n, 3, 3, 35), 5),
            self.convolution(halves, 3),
            self.convolution(integers(n, 3, 3, 35, most=40), 18),  # Winograd
            self.convolution(integers(n, 1, 1, 200), 11),  # widened
            self.convolution(integers(n, 1, 1, 301), 2, weight_zp=-9),
            self.convolution(integers(n, 1, 1, 403, most=8), 2),  # int4
            self.convolution(integers(3, 3, 3, 40), 8),  # folded
            tosa.DepthwiseConv()(
                self.input(integers(1, 6, 6, 2 * n)),
                constant(integers(3, 3, 2 * n, 1)),
                constant(np.zeros(1, np.int32)),
            ),
            tosa.MatMul()(self.input(floats(1, 2, 260)), constant(table.swapaxes(1, 2))),
            tosa.Gather()(constant(table), self.input(np.int32([[3, 1]]))),
            self.product(self.input(floats(2, 320)), n, 4, 32, False, "each", "float16"),
            self.product(self.input(floats(2, 320)), n, 8, 32, True),
        ]

    def input(self, data):
        self.inputs.append(data)
        self.values.append(Value(TensorType(DType.of(data.dtype), data.shape)))
        return self.values[-1]

    def convolution(self, weights, side, **attributes):
        x = self.rng.integers(-99, 99, (1, side, side, weights.shape[-1])).astype(weights.dtype)
        bias = np.zeros(1, np.int32 if weights.dtype == np.int8 else np.float32)
        return tosa.Conv(**attributes)(self.input(x), constant(weights), constant(bias))

    @property
    def size(self):
        """The bytes of the weights, if each tensor has its narrowest type and the table is tied."""
        found = [x.data for y in self.outputs[:-3] + self.outputs[-2:] for x in y.node.inputs[1:]]
        narrow = found[2].nbytes + found[10].nbytes + self.outputs[-4].node.inputs[1].type.nbytes
        return sum(x.nbytes for x in found) - narrow // 2


@pytest.mark.parametrize(
    ("target", "flags"),
    [("linux-x86_64", MEMORY_SANITIZERS), ("android-arm64", ["-fsanitize=thread"])],
)
def test_every_layout_is_made_from_one(target, flags, tmp_path, monkeypatch):
    if target == "linux-x86_64":  # as huge tensors are
        monkeypatch.setattr(repacking, "_BATCH", 20_000)
        monkeypatch.setattr(packing, "_GATHERED_BYTES", 20_000)
    layers, weights, wanted = Layers(), LibraryWeights(64, repacks=True), []
    graph = layers.graph(layers.outputs)
    for isa in reversed(platform_named(target).isas):
        program = build_program(graph, CpuTarget(isa, is_fallback=True))
        own = b"".join(program.weights.pieces())
        wanted += [(x, own[x.offset : x.offset + x.size]) for x in program.packings]
        weights.add(program)
    cpu_blocks, device = len(weights.blocks), DeviceProgram(graph, ~Capability(0)).program
    weights.add_for_device(device)
    assert weights.stored.size < 1.2 * layers.size

    stored, on_device = (b"".join(blob.pieces()) for blob in (weights.stored, device.weights))
    files = embedded("sb_weights", weights.stored.pieces())
    files["repacked.c"] = render("repacked.c", weights=weights, alignment=64)
    for at, text in enumerate(files.values()):
        (tmp_path / f"{at}.c").write_text(text)
    sizes = {
        "CPU_BLOCKS": cpu_blocks,
        "ALL_BLOCKS": len(weights.blocks),
        "CPU_BYTES": weights.repacked_size,
        "DEVICE_BYTES": len(on_device),
    }
    sources = *tmp_path.glob("*.c"), runtime.path_of("repack.c"), PROGRAMS / "repacked.c"
    includes = *runtime.INCLUDE_FLAGS, f"-I{runtime.DIRECTORY}/library"
    options = *STRICT, *flags, *includes, *(f"-D{x}={n}" for x, n in sizes.items())
    execute(tool("gcc"), *options, *sources, "-pthread", "-o", tmp_path / "repacked")
    command = tool("setarch"), "-R", tmp_path / "repacked"  # for the thread sanitizer
    made = subprocess.run(command, capture_output=True, check=True).stdout
    for block, data in wanted:
        region = made if block.region == REPACKED else stored
        assert region[block.offset : block.offset + block.size] == data
    assert made[weights.repacked_size :] == on_device


def test_a_layout_without_a_pattern_gets_no_copies():
    plain = Packing.of(np.zeros(5000, np.int8))
    order = np.random.default_rng(0).permutation(5000)
    shuffled, backwards = plain.then(lambda x: x[order]), plain.then(np.flip)
    stored = Stored(0, (plain,), plain)
    assert copies(stored, (shuffled,), shuffled, 20) is None
    assert [x.loops for x in copies(stored, (backwards,), backwards, 20)] == [((5000, 1, -1),)]


@pytest.mark.parametrize("target", ["cortex-m55", "wasm", "c"])
def test_one_instruction_set_reads_its_weights_in_place(target):
    layers = Layers()
    graph = Graph.of(layers.values[3:4], layers.outputs[3:4])
    model = Sample.of_graph("layer", graph, []).model
    files = library_sources([model], platform_named(target), "models").files
    assert "src/repack.c" not in files and "SB_REPACKED" not in files["src/model0.c"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["host", "android-arm64"])
def test_a_library_is_little_larger_than_its_weights(name, tmp_path):
    machine, layers = MACHINES[name], Layers(scale=16)
    skip_if_missing(machine.missing)
    model = Sample.of_graph("layers", layers.graph(layers.outputs), layers.inputs).model
    package = write_package([model], machine.platform, "net", tmp_path, gpu=True)
    assert package.files["lib/libnet.so"] <= 1.2 * layers.size + 2e6
    example, environment = linux_example(machine.platform, tmp_path, tmp_path)
    for isa in machine.platform.isas:
        assert "same bits" in execute(*machine.command, example, "--isa", isa.name, env=environment)
