"""Products with packed weights, in every form that has code of its own."""

import numpy as np

from samebits import tosa
from samebits.ir import DType, constant
from tests.support.random_values import GraphDraws


class PackedProducts(GraphDraws):
    def activations(self, rows, depth, dtype):
        """Every third row has extreme values, or else zeros or ties in its first block."""
        x = self.ordinary((rows, depth), dtype)
        for row in x[2::3]:
            count = min(depth, 16)
            ties = np.append(127, self.rng.integers(-127, 127, count - 1) + 0.5)
            row[:count] = self.pick([self.extreme((count,), dtype), 0, ties])
        return self.input(x)

    def product(self, x, outputs, bits, size, integer, zero_points=None, scales="float32"):
        grid = outputs, -(-x.shape[-1] // size)
        weights = self.ordinary((*grid, size * bits // 8), DType.UINT8)
        weights[0], weights[-1] = 0, 255
        zeros = {
            None: np.uint8([[1 << bits - 1]]),
            "one": np.uint8([[1]]),
            "each": self.rng.integers(1 << bits, size=grid, dtype=np.uint8),
            "float": self.ordinary(grid, x.dtype),
        }[zero_points]
        factors = self.ordinary(grid, DType.FLOAT16 if scales == "float16" else DType.FLOAT32)
        if scales == "bfloat16":
            factors = (factors.view(np.uint32) & 0xFFFF0000).view(np.float32)
        operands = weights, factors, zeros, self.ordinary((outputs,), x.dtype)
        return tosa.PackedMatMul(bits, integer)(x, *map(constant, operands))

    def random_product(self, rows=None):
        bits, integer = self.pick([2, 4, 4, 8]), self.chance(0.6)
        size = self.pick([16, 32, 32, 64, 256, 12, 600])
        depth = self.pick([size, 3 * size, 2 * size + 5, size - 3])
        dtype = self.pick([DType.FLOAT32, DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16])
        x = self.activations(rows or self.pick([1, 2, 3, 7, 13]), depth, dtype)
        zero_points = self.pick([None, None, "one", "each", "each" if integer else "float"])
        scales, outputs = self.pick(["float32", "float16", "bfloat16"]), self.pick([3, 32, 70, 129])
        return self.product(x, outputs, bits, size, integer, zero_points, scales)
