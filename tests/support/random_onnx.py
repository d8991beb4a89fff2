"""Seeded random ONNX models, in float or in QDQ form, as exporters write them."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper


class RandomOnnx:
    """Each step reads a recent NCHW tensor. Sizes repeat often, so that wrong axes still fit."""

    def __init__(self, seed, quantized=False, steps=8):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], []
        self.storage = self.pick([np.int8, np.uint8]) if quantized else None
        shape = self.pick([1, 1, 2]), *(self.pick([1, 3, 4, 4, 4, 6, 9]) for _ in range(3))
        self.shapes = {"x": shape}
        self.images = [self.rounded("x")]
        for _ in range(steps):
            x = self.pick(self.images[-2:])
            self.images.append(self.rounded(self.pick(self.STEPS)(self, x, self.shapes[x])))
        outputs = [self.pick(self.images[1:]), self.images[-1], self.head(self.images[-1])]
        x, *ys = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, self.shapes[name])
            for name in dict.fromkeys(["x", *outputs])
        )
        graph = helper.make_graph(self.nodes, "random", [x], ys, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        self.content = model.SerializeToString()

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def add(self, kind, shape, *operands, **attributes):
        name, inputs = f"{kind}{len(self.nodes)}", []
        for at, operand in enumerate(operands):
            inputs.append(operand if isinstance(operand, str) else f"{name}_{at}")
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(np.asarray(operand), inputs[-1]))
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        self.shapes[name] = tuple(map(int, shape))
        return name

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype("f4")

    def rounded(self, x):
        if self.storage is None:
            return x
        middle = np.iinfo(self.storage).min + 128
        pair = (
            np.float32(self.pick([0.031, 0.031, 0.043])),
            self.storage(middle + self.pick([0, 0, -19])),
        )
        stored = self.add("QuantizeLinear", self.shapes[x], x, *pair)
        return self.add("DequantizeLinear", self.shapes[x], stored, *pair)

    def weights(self, *shape):
        real = self.floats(*shape) / np.float32(math.sqrt(math.prod(shape[1:])))
        if self.storage is None:
            return real
        scales = abs(real).reshape(shape[0], -1).max(axis=1) / np.float32(63)
        stored = np.rint(real.T / scales).T.astype("i1")
        return self.add("DequantizeLinear", shape, stored, scales, np.zeros(shape[0], "i1"), axis=0)

    def window(self, shape):
        kernel, strides = (
            [self.pick(sizes) for _ in range(2)] for sizes in ([1, 2, 3, 3], [1, 1, 2])
        )
        pads = [int(self.rng.integers(k)) for k in kernel * 2]
        room = [n + a + b - k for n, a, b, k in zip(shape[2:], pads, pads[2:], kernel)]
        if min(room) < 0:
            return self.window(shape)
        sizes = [distance // stride + 1 for distance, stride in zip(room, strides)]
        return sizes, {"kernel_shape": kernel, "strides": strides, "pads": pads}

    def conv(self, x, shape):
        sizes, window = self.window(shape)
        group = self.pick([1, 1, shape[1]])
        outputs = group * self.pick([1, 2] if group > 1 else [1, 4, 4, 6])
        w = self.weights(outputs, shape[1] // group, *window["kernel_shape"])
        bias = [self.floats(outputs)] * self.pick([0, 1])
        return self.add("Conv", (shape[0], outputs, *sizes), x, w, *bias, group=group, **window)

    def pool(self, x, shape):
        sizes, window = self.window(shape)
        kind = self.pick(["MaxPool", "AveragePool"])
        counted = {"count_include_pad": self.pick([0, 1])} if kind == "AveragePool" else {}
        return self.add(kind, (*shape[:2], *sizes), x, **window, **counted)

    def activation(self, x, shape):
        kind = self.pick(["Relu", "Relu", "Clip", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish"])
        return self.add(kind, shape, x, *np.float32([-0.5, 1.25][: 2 * (kind == "Clip")]))

    def batch_norm(self, x, shape):
        scale, bias, mean, spread = self.floats(4, shape[1])
        return self.add("BatchNormalization", shape, x, scale, bias, mean, abs(spread) + 1)

    def with_constant(self, x, shape):
        sizes = [size if self.rng.random() < 0.4 else 1 for size in shape[self.rng.integers(4) :]]
        operands = [x, self.floats(*sizes)][:: self.pick([1, -1])]
        return self.add(self.pick(["Add", "Sub", "Mul", "Max"]), shape, *operands)

    def with_earlier(self, x, shape):
        other = self.pick([y for y in self.images if self.shapes[y] == shape])
        if self.rng.random() < 0.6:
            return self.add(self.pick(["Add", "Sub", "Mul"]), shape, x, other)
        axis = self.pick([1, 1, 2, 3])
        return self.add(
            "Concat", [n << (at == axis) for at, n in enumerate(shape)], x, other, axis=axis
        )

    def gate(self, x, shape):
        axes = self.pick([[2, 3], [1], [3]])
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        summary = self.add(self.pick(["ReduceMean", "ReduceMax"]), kept, x, np.array(axes))
        return self.add("Mul", shape, x, self.rounded(summary))

    def softmax(self, x, shape):
        return self.add("Softmax", shape, x, axis=self.pick([1, 2, -1]))

    def transpose(self, x, shape):
        perm = self.rng.permutation(4).tolist()
        return self.add("Transpose", [shape[axis] for axis in perm], x, perm=perm)

    def regroup(self, x, shape):
        """Split one axis, permute, and merge two: every kind of shuffle."""
        axis = self.pick([1, 2, 3])
        factor = self.pick([n for n in (1, 2, 3) if shape[axis] % n == 0])
        split = [*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :]]
        perm = [0, *(self.rng.permutation(4) + 1).tolist()]
        moved, at = [split[axis] for axis in perm], self.pick([1, 2, 3])
        merged = [*moved[:at], moved[at] * moved[at + 1], *moved[at + 2 :]]
        x = self.add("Transpose", moved, self.add("Reshape", split, x, np.array(split)), perm=perm)
        return self.add("Reshape", merged, x, np.array(merged))

    def pad(self, x, shape):
        pads = self.rng.integers(2, size=8) * np.tile([0, self.pick([0, 0, 1]), 1, 1], 2)
        return self.add(
            "Pad", shape + pads[:4] + pads[4:], x, pads, mode=self.pick(["constant", "edge"])
        )

    def slice(self, x, shape):
        axis, step = self.pick([1, 2, 3]), self.pick([1, 2])
        start = shape[axis] // 3
        sizes = [len(range(start, n, step)) if at == axis else n for at, n in enumerate(shape)]
        return self.add("Slice", sizes, x, *np.array([[start], [99], [axis], [step]]))

    def resize(self, x, shape):
        sizes, scales = (*shape[:2], 2 * shape[2], 2 * shape[3]), np.float32([1, 1, 2, 2])
        return self.add("Resize", sizes, x, "", scales, mode=self.pick(["nearest", "linear"]))

    def head(self, x):
        batch, inputs = self.shapes[x][0], math.prod(self.shapes[x][1:])
        flat = self.rounded(self.add("Flatten", (batch, inputs), x))
        parameters = self.weights(5, inputs), self.floats(5)
        return self.rounded(self.add("Gemm", (batch, 5), flat, *parameters, transB=1))

    STEPS = (
        *(conv, conv, conv, conv, pool, activation, activation, batch_norm, with_constant),
        *(with_earlier, with_earlier, gate, softmax, transpose, regroup, pad, slice, resize),
    )
