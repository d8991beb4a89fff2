"""A network as a list of layers with channels last, which no file format has touched."""

from dataclasses import dataclass, field

import numpy as np

LINEAR = ("conv", "depthwise", "transposed", "dense")
CLAMPS = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}


@dataclass
class Layer:
    """`faults` holds what only the TFLite writer can get wrong, by the name of the place."""

    name: str
    kind: str
    inputs: list
    shape: tuple
    clamp: str | None = None
    weights: np.ndarray | None = None
    bias: np.ndarray | None = None
    options: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)


def same_padding(size, kernel, stride):
    total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
    return total // 2, total - total // 2


class Design:
    def __init__(self, rng):
        self.rng, self.layers = rng, {}
        architecture = self.pick(self.classifier, self.segmenter, self.perceptron, self.classifier)
        self.outputs = [layer.name for layer in architecture()]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, kind, inputs, shape=None, clamp=None, **options):
        name = f"{kind}{len(self.layers)}"
        shape = tuple(shape or inputs[0].shape)
        layer = Layer(name, kind, [x.name for x in inputs], shape, clamp, options=options)
        self.layers[name] = layer
        return layer

    def weighted(self, layer, shape):
        spread = self.rng.uniform(0.5, 2.5, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        weights = self.rng.standard_normal(shape) * spread / np.sqrt(np.prod(shape[1:]))
        layer.weights = np.float32(weights * (2 if layer.clamp == "relu6" else 1))
        layer.bias = np.float32(self.rng.normal(0, 0.7, shape[0]))
        return layer

    def windowed(self, kind, x, channels, kernel, stride, clamp=None):
        even = self.rng.random() < 0.5
        pads = [
            (k // 2, k // 2) if even and k % 2 else same_padding(n, k, stride)
            for n, k in zip(x.shape[1:3], kernel)
        ]
        sizes = [(n + sum(p) - k) // stride + 1 for n, p, k in zip(x.shape[1:3], pads, kernel)]
        shape = (1, *sizes, channels)
        return self.add(kind, [x], shape, clamp, kernel=kernel, stride=stride, pads=pads)

    def conv(self, x, channels, kernel=None, stride=1, clamp="any"):
        kernel = kernel or self.pick((1, 1), (3, 3), (3, 3), (1, 3), (2, 2))
        clamp = self.pick(*CLAMPS) if clamp == "any" else clamp
        layer = self.windowed("conv", x, channels, kernel, stride, clamp)
        return self.weighted(layer, (channels, *kernel, x.shape[-1]))

    def depthwise(self, x, stride=1):
        channels, kernel = x.shape[-1] * self.pick(1, 1, 2), self.pick((3, 3), (5, 5))
        layer = self.windowed("depthwise", x, channels, kernel, stride, self.pick(*CLAMPS))
        return self.weighted(layer, (channels, *kernel, 1))

    def dense(self, x, units, clamp=None):
        """It flattens an image, and keeps the tokens of a sequence."""
        rows = x.shape[:1] if len(x.shape) == 4 else x.shape[:-1]
        layer = self.add("dense", [x], (*rows, units), clamp)
        return self.weighted(layer, (units, int(np.prod(x.shape) // np.prod(rows))))

    def by_channel(self, kind, x):
        layer = self.add(kind, [x])
        layer.weights = np.float32(self.rng.uniform(0.1, 1.5, x.shape[-1]))
        layer.bias = np.float32(self.rng.normal(0, 0.7, x.shape[-1]))
        return layer

    def function(self, x):
        kind = self.pick("sigmoid", "tanh", "hard_swish", "leaky_relu", "prelu")
        return self.by_channel(kind, x) if kind == "prelu" else self.add(kind, [x], alpha=0.2)

    def block(self, x):
        channels = x.shape[-1]
        match self.rng.integers(7):
            case 0:
                inner = self.depthwise(self.conv(x, 12, (1, 1)))
                inner = self.conv(inner, channels, (1, 1), clamp=None)
                return self.add("add", [x, inner], clamp=self.pick(None, "relu"))
            case 1:
                squeezed = self.conv(self.add("mean", [x], (1, 1, 1, channels)), 4, (1, 1), 1, None)
                gate = self.add("sigmoid", [self.conv(squeezed, channels, (1, 1), clamp=None)])
                return self.add("mul", [x, gate])
            case 2:
                parts = [self.conv(x, 4, (1, 1)), self.conv(x, 4, (3, 3))]
                return self.add("concat", parts, (*x.shape[:-1], 8))
            case 3:
                return self.function(self.conv(x, 8, clamp=None))
            case 4:
                kind, kernel = self.pick("max_pool", "average_pool"), self.pick((2, 2), (3, 3))
                layer = self.windowed(kind, x, channels, kernel, 2 if x.shape[1] > 4 else 1)
                sizes, stride = zip(x.shape[1:3], kernel), layer.options["stride"]
                layer.options["pads"] = [same_padding(n, k, stride) for n, k in sizes]
                return self.by_channel("scale", layer) if self.rng.random() < 0.5 else layer
            case 5:
                return self.depthwise(x, 2 if x.shape[1] > 4 else 1)
        return self.conv(x, self.pick(6, 8, 16), stride=2 if x.shape[1] > 4 else 1)

    def stem(self):
        size = self.pick((8, 8), (12, 16), (16, 16))
        x = self.add("input", [], (1, *size, self.pick(1, 3, 3, 3)))
        return self.conv(x, 8, (3, 3), self.pick(1, 2))

    def classifier(self):
        x = self.stem()
        for _ in range(self.rng.integers(2, 5)):
            x = self.block(x)
        if self.rng.random() < 0.4:
            x = self.add("mean", [x], (1, 1, 1, x.shape[-1]))
        if self.rng.random() < 0.4:
            x = self.dense(x, 16, "relu")
        x = self.dense(x, self.pick(2, 5, 10))
        return [self.add("softmax", [x]) if self.rng.random() < 0.5 else x]

    def segmenter(self):
        skip = self.stem()
        x = self.conv(skip, 8, (3, 3), 2)
        if self.rng.random() < 0.6:
            x = self.add("resize", [x], skip.shape, mode=self.pick("nearest", "half_pixel"))
        else:
            x = self.weighted(self.add("transposed", [x], skip.shape), (8, 2, 2, 8))
        x = self.block(self.add("concat", [x, skip], (*skip.shape[:-1], 16)))
        return [self.add("softmax", [self.conv(x, 4, (1, 1), clamp=None)]), self.conv(x, 4, (1, 1))]

    def perceptron(self):
        x = self.dense(self.add("input", [], (*self.pick((1,), (1, 6), (3,)), 16)), 16, "relu")
        inner = self.dense(self.function(self.dense(x, 24)), 16)
        return [self.dense(self.by_channel("scale", self.add("add", [x, inner])), 8)]
