"""Seeded choices, and tensors full of the values that compilers get wrong."""

from functools import cache

import numpy as np

from samebits.ir import DType, Graph, TensorType, Value, kind_of

ELEMENT_TYPES = [dtype for dtype in DType if dtype.storage is dtype]


@cache
def edge_values(dtype):
    """The ends of this type and of every other, ties, and for floats NaNs, zeros and denormals."""
    if dtype is DType.BOOL:
        return np.array([False, True])
    powers = [2**n for n in (0, 1, 3, 4, 5, 6, 7, 8, 11, 15, 16, 23, 24, 31, 32, 53, 63, 64)]
    whole = {sign * (power + by) for power in powers for by in (-1, 0, 1) for sign in (1, -1)}
    if dtype.is_integer:
        return np.array(sorted(n for n in whole if dtype.min <= n <= dtype.max), dtype.numpy)
    sizes = [0.5, 1.5, 2.5, 126.5, 127.5, 255.5, 65520, 2.0**-25, 88.7, 103.9, np.inf, np.nan]
    for info in map(np.finfo, "efd"):
        sizes += map(float, (info.smallest_subnormal, info.smallest_normal, info.max))
    with np.errstate(over="ignore"):
        edges = np.array([*sorted(whole), *sizes, *np.negative(sizes)], float).astype(dtype.numpy)
    neighbours = edges.view(f"u{dtype.size}") + np.array([[0], [1], [-1]]).astype(f"u{dtype.size}")
    return neighbours.view(dtype.numpy).ravel()  # past infinity lies a signalling NaN


_THRESHOLDS = [2.0**n for n in (-149, -127, -126, -125, -100, -99, -76, -63, -50, 0, 126, 127)]


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def ordinary(self, shape, dtype):
        if dtype.is_float:
            return self.rng.standard_normal(shape).astype(dtype.numpy)
        return self.rng.integers(dtype.min, dtype.max, shape, dtype.numpy, endpoint=True)

    def extreme(self, shape, dtype):
        """A mixture of edge cases, the most important few of those, small numbers and any bits."""
        if dtype is DType.BOOL:
            return self.ordinary(shape, dtype)
        ends = [-0.0, np.nan, -np.inf, np.inf] if dtype.is_float else [dtype.min, dtype.max]
        small = self.rng.integers(-9, 10, shape).astype(dtype.numpy)
        kinds = [
            self.rng.choice(edge_values(dtype), shape),
            self.rng.choice(np.array([0, *ends], dtype.numpy), shape),
            self.ordinary(shape, dtype) if dtype.is_float else small,
            small,
            self.ordinary(shape, DType(f"uint{8 * dtype.size}")).view(dtype.numpy),
        ]
        return np.asarray(np.choose(self.rng.integers(len(kinds), size=shape), kinds))

    def made_small(self, x):
        """Floats near where portable floats flush: as operands, or as their sums and products."""
        if kind_of(x.dtype) != "f" or self.chance(0.2):
            return x
        edges = np.array(_THRESHOLDS, "f4").view("u4")
        near = self.rng.choice(edges, x.shape) + self.rng.integers(-1, 3, x.shape)
        near = (near + (self.rng.integers(2, size=x.shape) << 31)).astype("u4").view("f4")
        with np.errstate(all="ignore"):
            scaled = x.astype("f8") * self.pick([1, 1, 2.0**-50, 2.0**-63, 2.0**-125])
            return np.where(self.rng.random(x.shape) < 0.25, near, scaled).astype(x.dtype)


class GraphDraws(Draws):
    """For building a graph by hand. `inputs` collects an array for each of its inputs."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.values, self.inputs = [], []

    def input(self, x):
        self.values.append(Value(TensorType(DType.of(x.dtype), x.shape)))
        self.inputs.append(x)
        return self.values[-1]

    def graph(self, outputs):
        outputs = list(outputs)  # a generator may add inputs
        return Graph.of(self.values, outputs)
