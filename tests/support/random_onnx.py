"""Seeded random ONNX models, in float or in QDQ form, as exporters write them."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# From opset 21 on, ONNX Runtime breaks int8 models as it optimises.
OPSETS = [helper.make_opsetid("", 20)]
LARGEST = 1500  # elements in a step's result


class MisfitError(Exception):
    """The step that was drawn does not suit the tensor."""


class Builder:
    """Adds nodes, with shapes from ONNX's own inference."""

    def __init__(self, seed, quantized):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.storage = self.pick([np.int8, np.uint8]) if quantized else None
        self.types = {}

    def pick(self, options):
        options = options.split() if isinstance(options, str) else options
        return options[self.rng.integers(len(options))]

    def picks(self, options, count=2):
        return [self.pick(options) for _ in range(count)]

    def shape(self, x):
        return tuple(size.dim_value for size in self.types[x].tensor_type.shape.dim)

    def add(self, kind, *operands, outputs=1, shape=None, **attributes):
        """The first result. `shape` is for a float one that inference cannot tell."""
        name, inputs = f"{kind}{len(self.nodes)}", []
        for at, operand in enumerate(operands):
            inputs.append(operand if isinstance(operand, str) else f"{name}_{at}")
            if not isinstance(operand, str):
                self.constants[inputs[-1]] = x = numpy_helper.from_array(
                    np.asarray(operand), inputs[-1]
                )
                self.types[x.name] = helper.make_tensor_type_proto(x.data_type, x.dims)
        results = [name, *(f"{name}:{at}" for at in range(1, outputs))]
        self.nodes.append(node := helper.make_node(kind, inputs, results, name, **attributes))
        if shape:
            self.types[name] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        else:
            schema = onnx.defs.get_schema(kind, OPSETS[0].version)
            self.types |= onnx.shape_inference.infer_node_outputs(
                schema, node, self.types, self.constants, opset_imports=OPSETS
            )
        self.require(all(n > 0 for n in self.shape(name)))
        return name

    def require(self, condition):
        if not condition:
            raise MisfitError

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype("f4")

    def rounded(self, x):
        if self.storage is None:
            return x
        scale = np.float32(self.pick([0.031, 0.031, 0.043]))
        zero_point = self.storage(np.iinfo(self.storage).min + self.pick([128, 128, 109]))
        stored = self.add("QuantizeLinear", x, scale, zero_point)
        return self.add("DequantizeLinear", stored, scale, zero_point)

    def weights(self, *shape, axis=0):
        """Of seven bits, so that ONNX Runtime on AVX2 has no pair of products to clip."""
        real = self.floats(*shape) / np.float32(math.sqrt(math.prod(shape) / shape[axis]))
        if self.storage is None:
            return real
        others = tuple(at for at in range(len(shape)) if at != axis)
        scales = abs(real).max(others if self.pick([1, 1, 0]) else None, keepdims=True) / 63
        stored, scales = np.rint(real / scales).astype("i1"), scales.squeeze()
        return self.add("DequantizeLinear", stored, scales, np.zeros_like(scales, "i1"), axis=axis)


class RandomOnnx(Builder):
    """Each step reads a recent NCHW tensor. Sizes repeat often, so that wrong axes still fit."""

    def __init__(self, seed, quantized=False, steps=8):
        super().__init__(seed, quantized)
        shape = self.pick([1, 1, 2]), *self.picks([1, 3, 4, 4, 4, 6, 9], 3)
        self.types["x"] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        self.images = [self.rounded("x")]
        while len(self.images) <= steps:
            x, count = self.pick(self.images[-2:]), len(self.nodes)
            step = self.pick(self.pick([self.COMMON, self.RARE]))
            try:
                y = step(self, x, self.shape(x))
                self.require(math.prod(self.shape(y)) <= LARGEST)
                self.images.append(self.rounded(y))
            except MisfitError:
                del self.nodes[count:]
        outputs = [self.pick(self.images[1:]), self.images[-1], self.head(self.images[-1])]
        x, *ys = (helper.make_value_info(n, self.types[n]) for n in dict.fromkeys(["x", *outputs]))
        used = [self.constants[n] for node in self.nodes for n in node.input if n in self.constants]
        graph = helper.make_graph(self.nodes, "random", [x], ys, used)
        model = helper.make_model(graph, opset_imports=OPSETS, ir_version=10)
        self.content = model.SerializeToString()

    def head(self, x):
        flat = self.rounded(self.add("Flatten", x))
        parameters = self.weights(5, self.shape(flat)[1]), self.floats(5)
        return self.rounded(self.add("Gemm", flat, *parameters, transB=1))

    def window(self, shape, dilated):
        kernel, strides = self.picks([1, 2, 3, 3]), self.picks([1, 1, 2, 3])
        window = {"kernel_shape": kernel, "strides": strides}
        if self.rng.random() < 0.2:  # ONNX Runtime takes neither dilations nor a negative padding
            self.require(all(k >= s for k, s in zip(kernel, strides)))
            return window | {"auto_pad": self.pick("SAME_UPPER SAME_LOWER")}
        dilations = self.picks([1, 1, 1, 2]) if dilated else [1, 1]
        window |= {"dilations": dilations} if dilated else {}
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
        pads = [int(self.rng.integers(k)) for k in kernel * 2]
        self.require(all(n + a + b >= s for n, a, b, s in zip(shape[2:], pads, pads[2:], spans)))
        self.require(all(n >= d for n, d in zip(shape[2:], dilations)))  # no window is all padding
        return window | {"pads": pads}

    def conv(self, x, shape):
        window = self.window(shape, dilated=True)
        group = self.pick([1, 1, shape[1], math.gcd(shape[1], 2)])
        outputs = group * self.pick([1, 2] if group > 1 else [1, 4, 4, 6])
        weights = self.weights(outputs, shape[1] // group, *window["kernel_shape"])
        bias = [self.floats(outputs)] * self.pick([0, 1])
        return self.add("Conv", x, weights, *bias, group=group, **window)

    def conv_transpose(self, x, shape):
        kernel, strides, outputs = self.picks([2, 3]), self.picks([1, 2]), self.pick([1, 4])
        operands = x, self.weights(shape[1], outputs, *kernel, axis=1), self.floats(outputs)
        extra = [int(self.rng.integers(stride)) for stride in strides]
        pads = self.picks([0, 0, 1], 4)
        return self.add(
            "ConvTranspose", *operands, strides=strides, pads=pads, output_padding=extra
        )

    def pool(self, x, shape):
        kind = self.pick("MaxPool AveragePool")
        window = self.window(shape, dilated=kind == "MaxPool")
        if "pads" in window:
            window["ceil_mode"] = self.pick([0, 0, 1])
        if kind == "AveragePool":
            # ONNX Runtime's integer kernel would also count what ceil_mode adds.
            unreliable = self.storage and window.get("ceil_mode")
            window["count_include_pad"] = 0 if unreliable else self.pick([0, 1])
        y = self.add(kind, x, **window)
        # Shape inference of this opset keeps a last window that starts beyond the input.
        axes = zip(self.shape(y)[2:], window["strides"], shape[2:], window.get("pads", []))
        self.require(all((count - 1) * stride < size + pad for count, stride, size, pad in axes))
        return y

    def activation(self, x, shape):
        kind = self.pick("Relu Relu Clip Sigmoid Tanh LeakyRelu HardSwish HardSigmoid")
        return self.add(kind, x, *np.float32([-0.5, 1.25][: 2 * (kind == "Clip")]))

    def function(self, x, shape):
        kind = self.pick("Abs Neg Erf Gelu Elu Selu Celu Mish Softplus Softsign Sin Cos Atan PRelu")
        return self.add(kind, x, *[self.floats(shape[1], 1, 1)] * (kind == "PRelu"))

    def function_of_positives(self, x, shape):
        positive = self.add("Add", self.add("Sigmoid", x), np.float32(0.5))
        kind = self.pick("Sqrt Log Exp Reciprocal Pow Div")
        exponent = np.float32(self.pick([2, 0.5, -1.5]))
        return self.add(
            kind, *{"Pow": [positive, exponent], "Div": [x, positive]}.get(kind, [positive])
        )

    def batch_norm(self, x, shape):
        scale, bias, mean, spread = self.floats(4, shape[1])
        return self.add("BatchNormalization", x, scale, bias, mean, abs(spread) + 1)

    def normalization(self, x, shape):
        """The epsilon is large, or else a flat tensor's rounding errors would be magnified."""
        axis, scale_and_bias = self.pick([1, 2, -1]), self.floats(2, shape[1])
        match kind := self.pick("Instance Layer LRN"):
            case "Instance":
                operands, options = scale_and_bias, {}
            case "Layer":
                operands, options = self.floats(2, *shape[axis:]), {"axis": axis}
            case _:
                return self.add(kind, x, size=3, alpha=0.5)
        return self.add(f"{kind}Normalization", x, *operands, epsilon=0.1, **options)

    def with_constant(self, x, shape):
        sizes = [size if self.rng.random() < 0.4 else 1 for size in shape[self.rng.integers(5) :]]
        operands = [x, self.floats(*sizes)][:: self.pick([1, -1])]
        return self.add(self.pick("Add Sub Mul Max Min"), *operands)

    def earlier(self, shape):
        return self.pick([y for y in self.images if self.shape(y) == shape])

    def with_earlier(self, x, shape):
        if self.rng.random() < 0.6:
            return self.add(self.pick("Add Add Sub Mul Max Sum Mean"), x, self.earlier(shape))
        return self.add("Concat", x, self.earlier(shape), axis=self.pick([1, 1, 2, -1]))

    def gate(self, x, shape):
        kind = self.pick("ReduceMean ReduceMax GlobalAveragePool GlobalMaxPool")
        axes = [self.pick([[2, 3], [1], [-1], [1, 3]])] * kind.startswith("Reduce")
        return self.add("Mul", x, self.rounded(self.add(kind, x, *axes)))

    def reduction(self, x, shape):
        kind, axes = self.pick("Sum Min L1 L2 LogSumExp SumSquare"), self.pick([[1], [2, 3], [-2]])
        reduced = self.add(f"Reduce{kind}", self.add("Tanh", x), axes, keepdims=0)
        return self.add("Sub", x, self.add("Unsqueeze", reduced, axes))

    def softmax(self, x, shape):
        return self.add(self.pick("Softmax Softmax LogSoftmax"), x, axis=self.pick([1, 2, -1]))

    def scan(self, x, shape):
        axis = self.pick([1, 2, -1])
        if self.pick([0, 1]):
            return self.add("TopK", x, [-(-shape[axis] // 2)], axis=axis, outputs=2)
        return self.add("CumSum", x, axis, exclusive=self.pick([0, 1]), reverse=self.pick([0, 1]))

    def product(self, x, shape):
        match self.rng.integers(3):
            case 0:
                return self.add("MatMul", x, self.weights(shape[3], self.pick([3, 4]), axis=1))
            case 1:
                other = self.rounded(self.add("Transpose", x, perm=[0, 1, 3, 2]))
                return self.add("MatMul", self.rounded(self.add("Softmax", x)), other)
        return self.add("Einsum", x, self.floats(shape[1], 4) / 2, equation="nchw,cd->ndwh")

    def decision(self, x, shape):
        """Made from the input, whose bits all runtimes share, so that none decides otherwise."""
        self.require(shape == self.shape(first := self.images[0]))
        match kind := self.pick("Greater LessOrEqual ArgMax ArgMin Floor Ceil Round Sign Mod"):
            case "Greater" | "LessOrEqual":
                return self.add("Where", self.add(kind, first, self.floats(shape[3])), x, first)
            case "ArgMax" | "ArgMin":
                axis = self.pick([1, 2, 3])
                return self.add("GatherElements", x, self.add(kind, first, axis=axis), axis=axis)
            case "Mod":
                whole = self.add(kind, self.add("Cast", first, to=TensorProto.INT32), np.int32(3))
                return self.add("Add", x, self.add("Cast", whole, to=TensorProto.FLOAT))
        return self.add("Add", x, self.add(kind, first))

    def transpose(self, x, shape):
        return self.add("Transpose", x, perm=self.rng.permutation(4).tolist())

    def regroup(self, x, shape):
        """Split one axis, permute, and merge two: every kind of shuffle."""
        axis = self.pick([1, 2, 3])
        factor = self.pick([n for n in (1, 2, 3) if shape[axis] % n == 0])
        x = self.add("Reshape", x, [*shape[:axis], factor, -1, *shape[axis + 1 :]])
        x = self.add("Transpose", x, perm=[0, *(self.rng.permutation(4) + 1).tolist()])
        moved, at = self.shape(x), self.pick([1, 2, 3])
        return self.add("Reshape", x, [*moved[:at], -1, *moved[at + 2 :]])

    def blocks(self, x, shape):
        if shape[1] % 4 == 0:
            return self.add("DepthToSpace", x, blocksize=2, mode=self.pick("DCR CRD"))
        self.require(shape[2] % 2 == shape[3] % 2 == 0)
        return self.add("SpaceToDepth", x, blocksize=2)

    def computed_shape(self, x, shape):
        sizes = self.add("Gather", self.add("Shape", x), [0, 1, 3, 2])
        return self.add("Reshape", x, sizes, shape=(*shape[:2], shape[3], shape[2]))

    def pad(self, x, shape):
        pads = self.rng.integers(3, size=8) * np.tile([0, self.pick([0, 0, 1]), 1, 1], 2)
        mode = self.pick("constant constant edge reflect wrap")
        self.require(mode in ("constant", "edge") or all(pads < 2 * shape))
        value = [np.float32(0.5)] * (mode == "constant") * self.pick([0, 1])
        return self.add("Pad", x, pads, *value, mode=mode)

    def slice(self, x, shape):
        axis, step = self.pick([1, 2, -1]), self.pick([1, 1, 2, -1, -2])
        start, end = (shape[axis] // 3, 99) if step > 0 else (-1, -99)
        return self.add("Slice", x, [start], [end], [axis], [step])

    def selection(self, x, shape):
        axis = self.pick([1, 2, 3])
        match self.pick("Gather Split Tile Trilu ScatterElements"):
            case "Gather":
                indices = self.rng.integers(-shape[axis], shape[axis], 4)
                return self.add("Gather", x, indices, axis=axis)
            case "Split":
                self.require(shape[axis] > 1)
                first = self.add("Split", x, axis=axis, num_outputs=2, outputs=2)
                return self.pick([first, f"{first}:1"])
            case "Tile":
                return self.add("Tile", x, [1 + (at == axis) for at in range(4)])
            case "Trilu":
                return self.add("Trilu", x, self.pick([-1, 0, 1]), upper=self.pick([0, 1]))
        indices = self.rng.random(shape).argsort(axis)
        return self.add("ScatterElements", x, indices, self.earlier(shape), axis=axis)

    def resize(self, x, shape):
        mode = self.pick("nearest nearest linear linear cubic")
        options = {
            "coordinate_transformation_mode": self.pick("half_pixel asymmetric align_corners")
        }
        if mode == "nearest":  # other factors put positions on ties, which rounding errors decide
            scales = np.float32([1, 1, *self.picks([1, 2, 2, 4])])
            return self.add("Resize", x, "", scales, mode=mode)
        return self.add(
            "Resize", x, "", "", [*shape[:2], *self.picks([2, 5, 8])], mode=mode, **options
        )

    def recurrence(self, x, shape):
        kind, gates = self.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction, cells = self.pick("forward reverse bidirectional"), self.pick([3, 4])
        rows = 1 + (direction == "bidirectional"), gates * cells
        weights = self.floats(*rows, shape[3]) / 2, self.floats(*rows, cells) / 2
        sequence = self.add("Reshape", x, [shape[2], -1, shape[3]])
        return self.add(kind, sequence, *weights, hidden_size=cells, direction=direction)

    def control(self, x, shape):
        def body(text):
            """A prime marks a name of the subgraph's own, which must be unique in the model."""
            text = text.replace("OUTER", f'"{x}"').replace("IMAGE", "float[?,?,?,?]")
            return onnx.parser.parse_graph(text.replace("'", suffix))

        suffix = f"_{len(self.nodes)}"
        if self.pick([0, 1]):
            step = body("""step (int64 i', bool go', IMAGE h') => (bool on', IMAGE y') {
                on' = Identity(go')  t' = Tanh(h')  y' = Sub(OUTER, t') }""")
            return self.add("Loop", self.pick([0, 1, 3]), "", x, body=step, shape=shape)
        peak = self.add("ReduceMax", self.images[0], keepdims=0)
        branches = {
            "then_branch": body("yes () => (IMAGE a') { a' = Relu(OUTER) }"),
            "else_branch": body("no () => (IMAGE b') { b' = Neg(OUTER) }"),
        }
        return self.add("If", self.add("Greater", peak, np.float32(2.2)), **branches, shape=shape)

    COMMON = (
        *(conv, conv, conv, conv, pool, pool, activation, activation, batch_norm, with_constant),
        *(with_earlier, with_earlier, gate, softmax, transpose, regroup, pad, slice, resize),
    )
    RARE = (
        *(conv_transpose, function, function_of_positives, normalization, reduction, scan, product),
        *(decision, decision, blocks, computed_shape, selection, selection, recurrence, control),
    )
