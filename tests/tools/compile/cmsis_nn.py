"""An int8 model as direct calls of CMSIS-NN, to count its instructions beside ours.

That is the library at its best: there is no interpreter, and what an interpreter would prepare
once is not counted.
"""

import math
from pathlib import Path

import numpy as np

from samebits import layers, runtime, tosa
from samebits.loader import Source
from samebits.numerics.rounding import fixed_point, round_away
from samebits.tools.compile.binaries import Toolchain
from tests.tools.compile.machines import PROGRAMS, execute

_EXAMPLES = runtime.DIRECTORY / "examples"
_FAMILIES = "BasicMath Convolution FullyConnected NNSupport Pooling Softmax Transpose"
_ADD_HEADROOM = 20  # bits, as in TFLite Micro
_SOFTMAX_INTEGER_BITS = 5
# The target has no C library, and the compiler brings its own memcpy.
_LIBC = {
    "stdio.h": "",
    "string.h": "#include <stddef.h>\n"
    "#define memcpy __builtin_memcpy\n#define memset __builtin_memset\n",
}


class CmsisNn:
    """A checkout of the library, built for one machine in `work`."""

    def __init__(self, checkout, machine, work):
        self.machine, self.work = machine, work
        for name, content in _LIBC.items():
            (work / name).write_text(content)
        self.tools = Toolchain(machine.platform, work, work)
        self.tools.flags += ["-O3", "-fbuiltin", f"-I{Path(checkout, 'Include').resolve()}"]
        self.tools.flags += [f"-I{work}", f"-I{PROGRAMS}", "-w"]
        folders = (Path(checkout, f"Source/{x}Functions").resolve() for x in _FAMILIES.split())
        sources = [path for x in folders for path in x.glob("*.c") if _is_for_int8(path.stem)]
        self.objects = self.tools.compile([*sources, _EXAMPLES / "mps2.c"])

    def run(self, model, x):
        """The instructions of one run of a file with one input and one output, and that output."""
        source, program = self.work / "calls.c", self.work / "calls.elf"
        source.write_text(_Program(Source(model).model.read(), x).text)
        script = f"-Wl,-T,{_EXAMPLES}/mps2.ld", "-Wl,-e,reset"
        self.tools.link([*self.tools.compile([source]), *self.objects, *script], program)
        ticks, output = execute(*self.machine.command, program).split()
        return round(int(ticks, 16) * self.machine.tick), bytes.fromhex(output)


def _is_for_int8(stem):
    return not {"s4", "f16", "f32", "flt", "lstm"} & set(stem.split("_"))


class _Program:
    def __init__(self, graph, x):
        self.declarations, self.setup, self.calls = [], [], []
        self.names = {graph.parameters[0]: self.array(x)}
        for node in graph.nodes:
            if isinstance(node.op, tosa.Reshape):
                self.names[node.output] = self.names[node.inputs[0]]
                continue
            self.names[node.output] = self.buffer("int8_t", node.output.type.size)
            _CALLS[type(node.op)](self, node.op, node.output, *node.inputs)
        (y,) = graph.results
        self.text = "\n".join(
            [
                '#include "arm_nnfunctions.h"\n#include "board.h"',
                "static int32_t scratch[8192];\nstatic const cmsis_nn_context ctx = {scratch};",
                *self.declarations,
                "int main(void) {",
                *self.setup,
                "start_measuring();",
                *self.calls,
                'print_hex(ticks(), 8, " ");',
                f"for (int at = 0; at < {y.type.size}; ++at)",
                f'  print_hex({self.names[y]}[at] & 255, 2, "");',
                "return 0;\n}",
            ]
        )

    def declare(self, kind, rest):
        self.declarations.append(f"static {kind} {(name := f'v{len(self.declarations)}')}{rest};")
        return name

    def buffer(self, kind, size):
        return self.declare(f"__attribute__((aligned(16))) {kind}", f"[{size}]")

    def array(self, values):
        kind = f"const __attribute__((aligned(16))) {values.dtype}_t"
        return self.declare(kind, f"[] = {_braced(values.ravel().tolist())}")

    def struct(self, kind, *fields):
        return "&" + self.declare(f"const cmsis_nn_{kind}", f" = {_braced(fields)}")

    def dims(self, *shape):
        return self.struct("dims", *[1] * (4 - len(shape)), *shape)

    def tensor(self, x):
        return self.dims(*x.shape), self.names.get(x) or self.array(x.data)

    def call(self, function, *arguments):
        self.calls.append(f"arm_{function}({', '.join(map(str, arguments))});")


def _braced(item):
    is_list = isinstance(item, list | tuple)
    return "{" + ", ".join(map(_braced, item)) + "}" if is_list else str(item)


def _multiplier(ratio):
    """CMSIS-NN's shifts count to the left."""
    multiplier, shift = fixed_point(ratio)
    return multiplier, 31 - shift.astype(np.int32)


def _clamp(op, y):
    q = y.quantization
    steps = np.clip(np.divide(op.activation, q.scale), -255, 255)
    return np.clip(round_away(steps) + q.zero_point, -128, 127).tolist()


def _scaling(p, y, x, w):
    ratio = x.quantization.scale * np.array(w.quantization.scales) / y.quantization.scale
    parts = _multiplier(np.broadcast_to(ratio, y.shape[-1:]))
    return [f"(int32_t *){p.array(part)}" for part in parts]


def _stride_and_padding(window):
    return window.stride[::-1], [before for before, _ in window.padding[::-1]]


def _convolution(p, op, y, x, w, bias):
    offsets = -x.quantization.zero_point, y.quantization.zero_point
    rest = *_stride_and_padding(op.window), op.window.dilation[::-1], _clamp(op, y)
    if op.groups == 1:
        name, weights = "convolve", p.tensor(w)
        parameters = p.struct("conv_params", *offsets, *rest)
    else:
        name, data = "depthwise_conv", w.data.transpose(3, 1, 2, 0)
        weights = p.dims(*data.shape), p.array(data)
        parameters = p.struct("dw_conv_params", *offsets, y.shape[-1] // x.shape[-1], *rest)
    scaling = p.struct("per_channel_quant_params", *_scaling(p, y, x, w))
    operands = *p.tensor(x), *weights, *p.tensor(bias), *p.tensor(y)
    p.call(f"{name}_wrapper_s8", "&ctx", parameters, scaling, *operands)


def _fully_connected(p, op, y, x, w, bias):
    (channels, depth), offset = w.shape, -x.quantization.zero_point
    weights, biases, sums = p.array(w.data), p.tensor(bias), p.buffer("int32_t", channels)
    p.setup.append(
        f"arm_vector_sum_s8({sums}, {depth}, {channels}, {weights}, {offset}, 0, {biases[1]});"
    )
    p.call(
        "fully_connected_wrapper_s8",
        p.struct("context", sums),
        p.struct("fc_params", offset, 0, y.quantization.zero_point, _clamp(op, y)),
        p.struct("quant_params", *_scaling(p, y, x, w), int(w.quantization.axis is not None)),
        *(p.dims(x.type.size // depth, 1, 1, depth), p.names[x]),
        *(p.dims(depth, 1, 1, channels), weights),
        *biases,
        *p.tensor(y),
    )


def _average_pool(p, op, y, x):
    parameters = p.struct("pool_params", *_stride_and_padding(op.window), _clamp(op, y))
    p.call("avgpool_s8", "&ctx", parameters, *p.tensor(x), p.dims(*op.kernel, 1), *p.tensor(y))


def _add(p, op, y, a, b):
    assert op.function == "add" and a.shape == b.shape
    common, q = 2 * max(a.quantization.scale, b.quantization.scale), y.quantization
    sides = (
        (-x.quantization.zero_point, *_multiplier(x.quantization.scale / common)) for x in (a, b)
    )
    result = p.names[y], q.zero_point, *_multiplier(common / 2**_ADD_HEADROOM / q.scale)
    operands = p.names[a], p.names[b], *next(sides), *next(sides), _ADD_HEADROOM
    p.call("elementwise_add_s8", *operands, *result, *_clamp(op, y), y.type.size)


def _softmax(p, op, y, x):
    one, row = 2 ** (31 - _SOFTMAX_INTEGER_BITS), x.shape[-1]
    multiplier, shift = _multiplier(op.beta * x.quantization.scale * one)
    least = -math.floor((2**_SOFTMAX_INTEGER_BITS - 1) * one / 2.0**shift)
    p.call("softmax_s8", p.names[x], x.type.size // row, row, multiplier, shift, least, p.names[y])


_CALLS = {
    layers.Convolution: _convolution,
    layers.FullyConnected: _fully_connected,
    layers.AveragePooling: _average_pool,
    layers.Binary: _add,
    layers.Softmax: _softmax,
}
