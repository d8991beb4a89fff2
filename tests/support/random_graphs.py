"""Seeded random model graphs, with odd sizes, ties and extremes."""

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Graph, Quantization, TensorType, Value, constant
from samebits.layers.binary import BINARY_FUNCTIONS
from samebits.layers.unary import UNARY_FUNCTIONS
from samebits.numerics.profiles import PROFILES
from tests.support.random_values import Draws

SPECIAL_FLOATS = [0.0, -0.0, 1e-42, -1e-39, 3e38, -3e38, np.inf, -np.inf, np.nan, 0.5, 1.5, -2.5]
CHANNELS = [1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 31, 32, 40, 64, 70]
_SINGLE = ("erf", "gelu")  # float64 lacks these
_PARAMETERS = {"hard_sigmoid": (0.2, 0.5), "leaky_relu": (0.1,), "elu": (1.0,)}


class RandomGraph(Draws):
    """Several short chains of layers. Every tensor in a chain may be an output."""

    def __init__(self, seed, dtype, chains=3, depth=3, sizes=(1, 2, 3, 5, 7, 9, 13, 20)):
        super().__init__(seed)
        self.dtype, profile = dtype, self.pick(list(PROFILES.values()))
        inputs, outputs = [], []
        for _ in range(chains):
            shape = self.pick([1, 1, 2]), self.pick(sizes), self.pick(sizes), self.pick(CHANNELS)
            inputs.append(x := Value(TensorType(dtype, shape, self.quantization())))
            for _ in range(depth):
                x = self.pick(self.STEPS)(self, x)
                if self.chance(0.3):
                    outputs.append(x)
            outputs.append(x)
        model = Graph.of(inputs, outputs)
        self.layer_count = sum(isinstance(node.op, layers.Layer) for node in model.nodes)
        self.graph = layers.lower(model, profile)
        self.inputs = [self.data(x.shape, dtype, special=self.chance(0.3)) for x in inputs]

    def data(self, shape, dtype, special=False):
        """Special floats are rare, or one NaN would reach every output of a dot product."""
        extremes = SPECIAL_FLOATS if dtype.is_float else [dtype.min, dtype.max]
        is_extreme = self.rng.random(shape) < (0.02 if dtype.is_float else 0.9) * special
        values = np.where(is_extreme, self.rng.choice(extremes, shape), self.ordinary(shape, dtype))
        with np.errstate(over="ignore"):
            return values.astype(dtype.numpy)

    def scales(self, around, count=1):
        """Half of the time powers of two, which make ties."""
        exponents = np.log2(around) + self.rng.uniform(-1.5, 1.5, count)
        return 2.0 ** (np.rint(exponents) if self.chance(0.5) else exponents)

    def quantization(self, around=0.05):
        if self.dtype.is_float:
            return None
        if self.dtype is DType.INT16:
            return Quantization.of(self.dtype, self.scales(around / 256))
        zero_point = self.pick([self.dtype.min, self.dtype.max, 0, *self.data(3, self.dtype)])
        return Quantization.of(self.dtype, self.scales(around), zero_point)

    def ending(self, around=0.05):
        activation = self.pick([layers.UNBOUNDED, layers.RELU, layers.Bounds(-1.0, 1.5)])
        return {"activation": activation, "output": self.quantization(around)}

    def window(self, x, dilated):
        kernel = [self.pick([1, 2, 3, 3, 5]) for _ in range(2)]
        stride = tuple(self.pick([1, 1, 2, 3]) for _ in kernel)
        dilation = tuple(self.pick([1, 1, 1, 2]) if dilated else 1 for _ in kernel)
        window = tosa.Window(stride, dilation)
        fits = all(span <= size for span, size in zip(window.spans(kernel), x.shape[1:3]))
        valid = fits and self.chance(0.3)
        return tuple(kernel), window if valid else window.same(x.shape[1:3], kernel)

    def parameters(self, x, shape):
        terms = np.prod(shape[1:])
        if self.dtype.is_float:
            weights = (self.data(shape, self.dtype) / np.sqrt(terms)).astype(self.dtype.numpy)
            return constant(weights), constant(self.data(shape[:1], self.dtype))
        legacy = self.dtype is DType.UINT8
        wide = self.dtype is DType.INT16
        stored, step = (DType.INT8, 0.05 / 256) if wide else (self.dtype, 0.05)
        around = step / (x.quantization.scale * 80 * np.sqrt(terms)) * self.pick([1, 1, 1, 200])
        scales = self.scales(around, 1 if legacy else shape[0])
        quantization = Quantization.of(stored, scales, self.pick([128, 100]) * legacy, axis=0)
        weights = self.data(shape, stored, special=self.chance(0.3))
        reach = self.pick([5000, 5000, 5000, 2**31 - 1])
        bias_type = DType.INT64 if wide and self.chance(0.5) else DType.INT32
        bias = constant(self.rng.integers(-reach, reach, shape[0]), bias_type)
        return constant(weights, quantization=quantization), bias

    def convolution(self, x):
        kernel, window = self.window(x, dilated=True)
        groups = self.pick([n for n in (1, 1, 1, 2, 4) if x.shape[3] % n == 0])
        shape = groups * self.pick(CHANNELS), *kernel, x.shape[3] // groups
        return layers.Convolution(window, groups, **self.ending())(x, *self.parameters(x, shape))

    def pointwise(self, x):
        shape = self.pick(CHANNELS), 1, 1, x.shape[3]
        return layers.Convolution(**self.ending())(x, *self.parameters(x, shape))

    def depthwise(self, x):
        kernel, window = self.window(x, dilated=True)
        shape = x.shape[3] * self.pick([1, 1, 1, 2]), *kernel, 1
        return layers.Convolution(window, x.shape[3], **self.ending())(
            x, *self.parameters(x, shape)
        )

    def residual(self, x):
        parameters = self.parameters(x, (x.shape[3], 1, 1, x.shape[3]))
        y = layers.Convolution(**self.ending())(x, *parameters)
        return layers.Binary("add", **self.ending(0.1))(x, y)

    def pool(self, x):
        kind = self.pick([layers.MaxPooling, layers.AveragePooling])
        return kind(*self.window(x, dilated=False), output=x.quantization)(x)

    def gate(self, x):
        axes = self.pick([(1, 2), (3,), (2,)])
        mean = layers.Mean(axes, output=self.quantization(0.02))(x)
        return layers.Binary(self.pick(["mul", "sub"]), **self.ending(0.1))(x, mean)

    def product(self, x):
        return layers.BatchMatMul(**self.ending(1))(x, tosa.transpose(x, (0, 1, 3, 2)))

    def transposed(self, x):
        shape = self.pick(CHANNELS[:8]), self.pick([1, 2, 3]), self.pick([2, 3]), x.shape[3]
        layer = layers.TransposeConvolution((self.pick([1, 2]), self.pick([1, 2])), **self.ending())
        return layer(x, *self.parameters(x, shape))

    def fully_connected(self, x):
        shape = self.pick(CHANNELS), x.shape[3]
        return layers.FullyConnected(**self.ending())(x, *self.parameters(x, shape))

    def resize(self, x):
        size, flags = (self.pick([2, 5, 8]), self.pick([2, 3, 9])), self.pick([0, 1, 2])
        mode = self.pick(["nearest", "bilinear"])
        return layers.ImageResize(size, mode, flags == 1, flags == 2, output=x.quantization)(x)

    def activation(self, x):
        name = self.pick(["hard_swish"] * 5 + list(UNARY_FUNCTIONS))
        if name in ("log", "sqrt", "rsqrt") or (self.dtype is DType.FLOAT64 and name in _SINGLE):
            name = "abs" if self.dtype.is_float else name  # NaN would hide the later layers
        return layers.Unary(name, _PARAMETERS.get(name, ()), output=self.quantization())(x)

    def binary(self, x):
        name = self.pick([name for name in BINARY_FUNCTIONS if name not in ("pow", "atan2")])
        return layers.Binary(name, **self.ending(0.1))(x, tosa.Reverse(3)(x))

    def softmax(self, x):
        fixed = (2**-15, 0) if self.dtype is DType.INT16 else (1 / 256, self.dtype.min)
        output = x.quantization and Quantization.of(self.dtype, *fixed)
        return layers.Softmax(self.pick([3, 3, 1]), output=output)(x)

    def rearrange(self, x):
        axis = self.pick([1, 2, 3])
        size = x.shape[axis]
        padding = [self.rng.integers(3, size=2) * (at == axis) for at in range(4)]
        return self.pick(
            [
                lambda: tosa.transpose(x, (0, *self.rng.permutation([1, 2, 3]))),
                lambda: tosa.reshape(x, (x.shape[0], x.shape[2], x.shape[3], x.shape[1])),
                lambda: tosa.concat([x, tosa.Reverse(axis)(x)], axis),
                lambda: tosa.slice_axis(x, axis, size // 3, size),
                lambda: tosa.pad(x, padding),
                lambda: tosa.Tile(tuple(1 + (at == axis) for at in range(4)))(x),
            ]
        )()

    STEPS = (
        *(convolution, convolution, pointwise, depthwise, depthwise, residual, pool, gate),
        *(product, activation, softmax, rearrange, rearrange, rearrange),
        *(transposed, fully_connected, resize, activation, binary),
    )
