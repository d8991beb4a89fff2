"""A graph for each schedule that random graphs seldom reach, with inputs that have ties."""

import numpy as np

from samebits import tosa
from samebits.ir import DType, Graph, TensorType, Value, constant


class Case:
    def __init__(self, name):
        self.rng, self.values, self.inputs = np.random.default_rng(0), [], []
        outputs = list(getattr(self, name)())
        self.graph = Graph.of(self.values, outputs)

    def data(self, dtype, *shape):
        if dtype.is_float:
            return self.rng.standard_normal(shape).astype(dtype.numpy)
        return self.rng.integers(-128, 128, shape).astype(dtype.numpy)

    def input(self, dtype, *shape, among=None):
        self.values.append(Value(TensorType(dtype, shape)))
        data = self.data(dtype, *shape) if among is None else self.rng.choice(among, shape)
        self.inputs.append(data.astype(dtype.numpy))
        return self.values[-1]

    def transposes(self):
        for dtype in (DType.INT8, DType.FLOAT16, DType.FLOAT32, DType.INT64):
            yield tosa.transpose(self.input(dtype, 2, 17, 3, 151), (2, 3, 0, 1))
        x, bias = self.input(DType.FLOAT32, 2, 16, 5, 7), self.input(DType.FLOAT32, 1, 1, 1, 16)
        yield tosa.cast(tosa.add(tosa.transpose(x, (0, 2, 3, 1)), bias), DType.INT16)

    def volumes(self):
        window = tosa.Window((2, 1, 2), (2, 1, 1), ((1, 2), (1, 1), (0, 1)))
        for dtype, total, zero_point in ((DType.FLOAT32,) * 2 + (0,), (DType.INT8, DType.INT32, 3)):
            for groups in (1, 3):
                x = self.input(dtype, 2, 6, 4, 6, 3)
                weights, bias = self.data(dtype, 9, 2, 3, 3, 3 // groups), self.data(total, 9)
                convolution = tosa.Conv(window, zero_point, groups=groups)
                yield convolution(x, constant(weights), constant(bias))

    def distant_rows(self):
        window = tosa.Window((1, 1), (7, 2), ((7, 7), (2, 2)))
        weights, bias = self.data(DType.FLOAT32, 5, 3, 3, 40), self.data(DType.FLOAT32, 5)
        x = self.input(DType.FLOAT32, 2, 10, 9, 40)
        yield tosa.Conv(window)(x, constant(weights), constant(bias))
        window = tosa.Window((1, 2, 1), (1, 6, 1), ((1, 0), (6, 6), (1, 1)))
        weights, x = (
            self.data(DType.FLOAT32, 5, 2, 3, 3, 40),
            self.input(DType.FLOAT32, 1, 3, 9, 8, 40),
        )
        yield tosa.Conv(window)(x, constant(weights), constant(bias))

    def planar_images(self):
        window = tosa.Window((2, 2), padding=((1, 1), (1, 1)))
        for dtype, total in ((DType.FLOAT32, DType.FLOAT32), (DType.INT8, DType.INT32)):
            x = tosa.transpose(self.input(dtype, 2, 3, 13, 39), (0, 2, 3, 1))
            weights, bias = self.data(dtype, 8, 3, 3, 3), self.data(total, 8)
            yield tosa.Conv(window)(x, constant(weights), constant(bias))

    def few_outputs(self):
        """Pixels that share a vector, before epilogues that differ by channel and by pixel."""
        for shape, size, count, convolution in (
            ((2, 8, 24, 3), (3, 3), 8, tosa.Conv(tosa.Window((2, 2), padding=((0, 1),) * 2), -128)),
            ((1, 5, 30, 5), (2, 5), 3, tosa.Conv(tosa.Window(padding=((1, 0), (3, 1))), 9, -128)),
            ((1, 4, 18, 1), (3, 3), 1, tosa.Conv(input_zp=127)),
            (
                (1, 3, 3, 13, 2),
                (2, 2, 2),
                2,
                tosa.Conv(tosa.Window((1,) * 3, (1,) * 3, ((0, 0),) * 3)),
            ),
        ):
            x, weights = (
                self.input(DType.INT8, *shape),
                self.data(DType.INT8, count, *size, shape[-1]),
            )
            total = convolution(x, constant(weights), constant(self.data(DType.INT32, count)))
            multipliers = constant(self.rng.integers(1 << 30, 1 << 31, count), DType.INT32)
            y = tosa.Rescale(DType.INT8)(total, multipliers, constant([39] * count, DType.INT8))
            yield tosa.maximum(y, self.input(DType.INT8, *y.shape[:-1], 1))

    def depthwise(self):
        """Lanes down and across the filter, both phases, and last blocks that overlap."""
        for shape, size, stride in (
            ((2, 5, 6, 88), (3, 3), 1),
            ((1, 7, 9, 120), (5, 2), 2),
            ((1, 2, 21, 8), (1, 6), 1),
        ):
            window = tosa.Window((stride, stride)).same(shape[1:3], size)
            weights = self.data(DType.INT8, *size, shape[3], 1)
            x, bias = self.input(DType.INT8, *shape), self.data(DType.INT32, shape[3])
            yield tosa.DepthwiseConv(window, 9)(x, constant(weights), constant(bias))

    def direct_depthwise(self):
        """Every count of tiles between padded ends. Padding counts in the last two layers."""
        for shape, size, window in (
            ((2, 4, 45, 8), (3, 3), tosa.Window(padding=((1, 1), (1, 1)))),
            ((1, 6, 41, 24), (3, 3), tosa.Window((2, 2), padding=((1, 0), (0, 2)))),
            ((1, 3, 13, 75), (2, 4), tosa.Window((1, 1), (3, 2), ((4, 1), (3, 0)))),
            ((1, 2, 2, 19), (5, 7), tosa.Window(padding=((2, 2), (3, 3)))),
        ):
            weights = self.data(DType.FLOAT32, *size, shape[3], 1)
            x, bias = self.input(DType.FLOAT32, *shape), self.data(DType.FLOAT32, shape[3])
            yield tosa.DepthwiseConv(window)(x, constant(weights), constant(bias))
        tiny, zeros = np.full((2, 2, 4, 1), 1e-30, np.float32), np.zeros(4, np.float32)
        infinite = np.concatenate([tiny[:1] * np.inf, tiny[1:]])
        for weights, bias in ((tiny, zeros), (infinite, zeros), (tiny, -zeros)):
            x = self.input(DType.FLOAT32, 1, 2, 2, 4, among=[-1e-30])
            convolution = tosa.DepthwiseConv(tosa.Window(padding=((1, 1), (1, 1))))
            yield convolution(x, constant(weights), constant(bias))

    def prologues(self):
        """Passes that a convolution computes, and then two that would slow it down."""

        def image(*shape):
            return self.input(DType.FLOAT32, 2, *shape)

        def convolved(x, size, padding=0):
            weights = self.data(DType.FLOAT32, 16, size, size, x.shape[3])
            convolution = tosa.Conv(tosa.Window(padding=((padding, padding),) * 2))
            return convolution(x, constant(weights), constant(self.data(x.dtype, 16)))

        joined = tosa.concat([image(3, 5, 19), image(3, 5, 16), image(3, 5, 2)], 3)
        yield convolved(tosa.maximum(tosa.mul(joined, image(1, 1, 37)), 0), 1)
        yield convolved(tosa.concat([image(4, 1, 16), image(4, 6, 16)], 2), 3, 1)
        shuffled = tosa.transpose(image(2, 3, 2, 32), (0, 1, 3, 2, 4))
        yield convolved(tosa.reshape(shuffled, (2, 4, 6, 16)), 2)
        yield convolved(tosa.transpose(image(16, 2, 3), (0, 2, 3, 1)), 1)
        yield convolved(tosa.sigmoid(image(2, 3, 16)), 1)

    def fused_producers(self):
        """Pointwise layers that are computed inside the depthwise ones that read them."""
        for dtype, channels, size, stride in (
            (DType.INT8, 72, (3, 3), 1),
            (DType.INT8, 24, (5, 2), 2),
            (DType.FLOAT32, 20, (3, 3), 2),
        ):
            x, zero_point = self.convolution(dtype, (2, 7, 6, 10), channels, 1), 0
            bias = constant(self.data(x.dtype, channels))
            if not dtype.is_float:
                scale = constant(1_234_567_891, DType.INT32), constant(39, DType.INT8)
                x = tosa.Rescale(dtype, output_zp=(zero_point := -9))(x, *scale)
            window = tosa.Window((stride, stride)).same(x.shape[1:3], size)
            weights = constant(self.data(dtype, *size, channels, 1))
            yield tosa.DepthwiseConv(window, zero_point)(x, weights, bias)

    def convolution(self, dtype, shape, count, size, **attributes):
        total, channels = dtype if dtype.is_float else DType.INT32, shape[-1]
        weights = self.data(dtype, count, size, size, channels // attributes.get("groups", 1))
        operands = self.input(dtype, *shape), constant(weights), constant(self.data(total, count))
        return tosa.Conv(**attributes)(*operands)

    def skipped_padding(self):
        """Also layers that differ from the first only in what makes the padding count."""
        same = tosa.Window(padding=((1, 1), (1, 1)))
        uneven = tosa.Window((2, 2), (2, 1), ((7, 3), (2, 2)))
        yield self.convolution(DType.INT8, (2, 5, 7, 32), 20, 3, window=uneven, input_zp=-128)
        yield self.convolution(DType.INT8, (1, 3, 19, 8), 13, 3, window=same, input_zp=-128)
        tiny = np.full((16, 3, 3, 8), 1e-30, np.float32) * np.arange(1, 9, dtype=np.float32)
        infinite, zeros = tiny.copy(), np.zeros(16, np.float32)
        infinite[3, 0, 0, 0], zeros[0] = np.inf, 1
        for weights, bias in ((tiny, zeros), (infinite, zeros), (tiny, -zeros)):
            x = self.input(DType.FLOAT32, 1, 3, 6, 8, among=[-1e-30] * 40 + [1])
            yield tosa.Conv(same)(x, constant(weights), constant(bias))

    def shared_vectors(self):
        """Vectors that hold several groups, or the channels of two pixels."""
        yield self.convolution(DType.INT8, (1, 3, 5, 80), 80, 2, groups=20, input_zp=3)
        yield self.convolution(DType.FLOAT32, (1, 2, 3, 8), 16, 1, groups=4)
        yield self.convolution(DType.INT8, (1, 3, 7, 10), 21, 1, input_zp=-5)
        for _ in range(2):  # the second one takes the kernel of the first
            yield self.convolution(DType.FLOAT32, (1, 1, 9, 12), 24, 1)
        yield self.convolution(DType.FLOAT32, (2, 4, 21, 1), 3, 3, window=tosa.Window((1, 2)))
        yield self.convolution(DType.FLOAT32, (1, 5, 19, 7), 3, 5)
        self.inputs[-1][0, 1, 9, 2] = np.inf  # it must not reach the other pixels of its vector

    def products(self):
        for dtype, zero_points in ((DType.FLOAT16, (0, 0)), (DType.INT8, (-128, 127))):
            for rows in (1, 23):
                operands = self.input(dtype, 2, rows, 13), self.input(dtype, 2, 13, 37)
                yield tosa.MatMul(*zero_points)(*operands)

    def winograd(self):
        """Ragged squares, odd counts of channels, several bands, and weights of nine bits."""
        same, uneven = (tosa.Window(padding=p) for p in (((1, 1), (1, 1)), ((0, 2), (2, 0))))
        for shape, count, convolution in (
            ((2, 19, 22, 17), 21, tosa.Conv(same, input_zp=-128)),
            ((1, 45, 41, 32), 40, tosa.Conv(input_zp=5, weight_zp=-128)),
            ((3, 31, 3, 64), 48, tosa.Conv(uneven, input_zp=127)),
            ((1, 24, 23, 100), 96, tosa.Conv(same)),  # too large to store transformed
        ):
            x = self.input(DType.INT8, *shape, among=[-128, 127, -1, 60])
            weights, bias = (
                self.data(DType.INT8, count, 3, 3, shape[3]),
                self.data(DType.INT32, count),
            )
            yield convolution(x, constant(weights), constant(bias))

    def wide_pools(self):
        window = tosa.Window(padding=((3, 3), (1, 4)))
        for ignore_nan in (False, True):
            among = [0.0, -0.0, -1.0] * 40 + [np.nan]
            x = self.input(DType.FLOAT32, 1, 9, 8, 9, among=among)
            yield tosa.MaxPool((7, 6), window, ignore_nan)(x)

    def spare_lanes(self):
        """Range analysis drops the guards, which the unused lanes of a short vector would need."""
        x = tosa.cast(self.input(DType.INT8, 13), DType.INT32)
        near = tosa.sub(tosa.add(x, np.arange(13) + 10**9), 10**9)
        yield tosa.Table(np.arange(513, dtype="i2"))(tosa.cast(near, DType.INT16))
        yield tosa.intdiv(self.input(DType.INT32, 5), np.arange(2, 7))

    def rankings(self):
        for k, largest in ((1, True), (2, False), (11, True), (32, False), (45, True)):
            x = self.input(DType.FLOAT32, 3, 45, 2, among=[0.0, -0.0, np.nan, *range(-6, 6)])
            yield from tosa.TopK(k, 1, largest).apply(x)

    def long_extremes(self):
        """Rows of several registers, in which the order of zeros and NaNs would show."""
        among = [0.0, -0.0, -1.0, -np.inf] * 60 + [np.nan]
        for ignore_nan, kind in ((False, "MAX"), (True, "MIN")):
            x = self.input(DType.FLOAT32, 40, 165, among=among)
            yield tosa.Reduce(kind, 1, ignore_nan)(x)
            yield tosa.ArgMax(1, ignore_nan)(x)
            yield tosa.ArgMax(1, ignore_nan)(
                self.input(DType.FLOAT16, 9, 17, among=[np.nan] * 20 + [1])
            )
        yield tosa.ArgMax(1)(self.input(DType.INT16, 3, 300))
        yield tosa.ArgMax(1)(self.input(DType.INT8, 30, 21, among=[-128] * 30 + [-1, 0, 127]))
        yield tosa.ArgMax(1)(self.input(DType.UINT8, 3, 300))
        yield tosa.ArgMax(1)(self.input(DType.BOOL, 9, 70, among=[False] * 50 + [True]))

    def row_passes(self):
        """Each result is one kernel."""
        x = self.input(DType.FLOAT32, 3, 23, 150)
        powers = tosa.exp(tosa.sub(x, tosa.Reduce("MAX", 2)(x)))
        yield tosa.divide(powers, tosa.Reduce("SUM", 2)(powers))
        x = tosa.cast(self.input(DType.FLOAT16, 9, 5, 14), DType.FLOAT32)
        mean = tosa.reshape(tosa.Reduce("SUM", 1)(tosa.reshape(x, (9, 70))), (9, 1, 1))
        deviation = tosa.sub(x, mean)
        spread = tosa.Reduce("SUM", 1)(tosa.mul(deviation, deviation))
        scaled = tosa.mul(
            tosa.mul(deviation, tosa.rsqrt(spread)), self.data(DType.FLOAT32, 1, 5, 1)
        )
        yield tosa.cast(tosa.mul(scaled, 100), DType.INT8)

    def crossed_rows(self):
        """A row of the result needs the sums of other rows."""
        x = self.input(DType.FLOAT32, 64, 64)
        yield tosa.sub(x, tosa.reshape(tosa.Reduce("SUM", 1)(x), (1, 64)))
        yield tosa.Reduce("MAX", 0)(tosa.mul(x, tosa.Reduce("MIN", 1)(x)))

    def lines(self):
        yield tosa.CumSum(1)(self.input(DType.FLOAT16, 2, 9, 75))
        yield tosa.CumSum(0)(self.input(DType.INT32, 5, 11, 3))
        for dtype, shape, k, largest, among in (
            (DType.FLOAT32, (7, 12, 5), 4, True, [0.0, -0.0, np.nan, -np.inf, 1]),
            (DType.FLOAT16, (19, 6), 6, False, [0.0, -0.0, np.nan, np.inf, 1]),
            (DType.INT8, (19, 9), 3, True, [-128, -128, 127]),
            (DType.UINT32, (2, 40), 20, False, [0, 2**31, 2**32 - 1]),
            (DType.FLOAT64, (2, 40), 20, True, [0.0, -0.0, np.nan, -1, 1]),
        ):
            yield from tosa.TopK(k, 1, largest).apply(self.input(dtype, *shape, among=among))

    def scattered_reads(self):
        """Each lane has its own index, which may lie outside."""
        for dtype, channels in ((DType.FLOAT32, 1), (DType.INT8, 3)):
            indices = tosa.add(tosa.cast(self.input(DType.INT8, 1, 37), DType.INT32), 30)
            values = tosa.transpose(self.input(dtype, channels, 9, 11), (2, 1, 0))
            picked = tosa.Gather()(tosa.reshape(values, (1, 99, channels)), indices)
            yield tosa.maximum(picked, self.input(dtype, 1, 37, 1))

    def ties_away(self):
        """Ties and their neighbours, up to the ends of each type."""
        ties = np.float32([0, 0.5, 1.5, 2.5, 126.5, 127.5, 128.5, 255.5, 2**23 - 0.5, 2**24, 2**31])
        near = [ties, *(np.nextafter(ties, np.float32(end)) for end in (0, np.inf))]
        values = np.concatenate([*near, np.float32([2**63, np.inf, np.nan])])
        x = self.input(DType.FLOAT32, 2, len(values))
        self.inputs[-1][:] = values, -values
        for dtype in (DType.INT8, DType.UINT8, DType.INT32, DType.INT64):
            yield tosa.cast(tosa.round_away(x), dtype)

    def padded_pixels(self):
        for dtype, channels in ((DType.INT8, 16), (DType.FLOAT32, 32)):
            x, fill = self.input(dtype, 3, 11, channels), constant(np.ones(1, dtype.numpy))
            padded = tosa.Pad(((1, 0), (2, 1), (0, 0)))(x, fill)
            yield tosa.maximum(padded, self.input(dtype, 4, 14, 1))

    def pixel_shuffles(self):
        for dtype in (DType.INT8, DType.FLOAT32):
            shuffled = tosa.transpose(self.input(dtype, 2, 45, 3, 3), (0, 2, 1, 3))
            rows = tosa.reshape(shuffled, (6, 135))
            yield tosa.maximum(rows, self.input(dtype, *rows.shape))

    def reshaped_epilogue(self):
        """All but the last factor, which differs by row, can go before the RESHAPE."""
        parameters = self.data(DType.INT8, 20, 1, 1, 9), self.data(DType.INT32, 20)
        total = tosa.Conv()(self.input(DType.INT8, 1, 1, 6, 9), *map(constant, parameters))
        y = tosa.cast(tosa.reshape(total, (2, 3, 20)), DType.FLOAT32)
        y = tosa.add(tosa.mul(y, self.data(DType.FLOAT32, 20)), self.input(y.dtype, *y.shape))
        yield tosa.mul(y, self.input(y.dtype, 2, 3, 1))


FURTHER_NAMES = [
    "direct_depthwise",
    "prologues",
    "ties_away",
    "padded_pixels",
    "pixel_shuffles",
    "fused_producers",
    "long_extremes",
    "row_passes",
    "crossed_rows",
    "lines",
    "scattered_reads",
    "reshaped_epilogue",
]
NAMES = [
    "transposes",
    "volumes",
    "distant_rows",
    "planar_images",
    "few_outputs",
    "depthwise",
    "skipped_padding",
    "shared_vectors",
    "products",
    "winograd",
    "wide_pools",
    "spare_lanes",
    "rankings",
]
