"""Products and tables whose constants are large enough to be stored in other forms."""

import numpy as np

from samebits import tosa
from samebits.ir import DType, constant
from tests.support.random_values import GraphDraws, edge_values


class NarrowWeights(GraphDraws):
    def weights(self, shape, stored, dtype):
        """Numbers that `stored` holds, in `dtype`. The first row has its finite extremes."""
        weights = self.ordinary(shape, stored)
        if stored.is_float:
            edges = edge_values(stored)
            with np.errstate(invalid="ignore"):
                weights[0] = self.rng.choice(edges[np.isfinite(edges)], shape[1:])
        return weights.astype(dtype.numpy)

    def convolution(self, shape, weights):
        dtype = DType.of(weights.dtype)
        bias = self.ordinary(weights.shape[:1], dtype if dtype.is_float else DType.INT32)
        op = tosa.Conv(input_zp=0 if dtype.is_float else -3)
        return op(self.input(self.ordinary(shape, dtype)), constant(weights), constant(bias))

    def fully_connected(self, rows, matrix):
        return self.convolution((1, 1, rows, matrix.shape[1]), matrix[:, None, None])

    def matmul(self, rows, matrix):
        x = self.ordinary((1, rows, matrix.shape[1]), DType.of(matrix.dtype))
        return tosa.MatMul()(self.input(x), constant(matrix.T[None]))

    def gather(self, table):
        indices = np.int32([[0, 17, len(table) - 1, len(table), -1]])
        return tosa.Gather()(constant(table[None]), self.input(indices))
