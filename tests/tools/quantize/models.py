"""Small float models, and data for them."""

import numpy as np

from tests.support.onnx_models import onnx_model


def normal(*shape, seed=0, spread=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * spread).astype(np.float32)


def saved(folder, content, name="model.onnx"):
    (folder / name).write_bytes(content)
    return folder / name


def classifier():
    """With a residual sum, and a hard swish and a gate as exporters spell them."""
    return onnx_model(
        """(float[N, 3, 8, 8] image) => (float[N, 4] scores) {
            [stem] a = Conv<pads = [1, 1, 1, 1]>(image, w1, b1)
            shifted = Add(a, three)
            clipped = Clip(shifted, zero, six)
            product = Mul(a, clipped)
            b = Div(product, six)
            [depthwise] c = Conv<pads = [1, 1, 1, 1], group = 8>(b, w2)
            gate = HardSigmoid(c)
            d = Add(b, gate)
            e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
            f = GlobalAveragePool(e)
            g = Flatten(f)
            [head] scores = Gemm<transB = 1>(g, w3)
        }""",
        w1=normal(8, 3, 3, 3, spread=0.3),
        b1=normal(8),
        w2=normal(8, 1, 3, 3, spread=0.3),
        w3=normal(4, 8),
        zero=np.float32(0),
        three=np.float32(3),
        six=np.float32(6),
    )


def images(count, seed=1):
    return normal(count, 3, 8, 8, seed=seed)


def detector():
    return onnx_model(
        """(float[1, 6] x) => (float[1, 6] found) {
            boxes = MatMul(x, large)
            logits = MatMul(x, small)
            scores = Sigmoid(logits)
            [join] found = Concat<axis = 1>(boxes, scores)
        }""",
        large=normal(6, 4, spread=50),
        small=normal(6, 2),
    )


def transformer():
    return onnx_model(
        """(int64[1, 6] ids, float[1, 6] mask) => (float[1, 6, 8] y) {
            embedded = Gather(table, ids)
            x = LayerNormalization(embedded, gain)
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            kt = Transpose<perm = [0, 2, 1]>(k)
            logits = MatMul(q, kt)
            hidden = Sub(one, mask)
            penalty = Mul(hidden, lowest)
            masked = Add(logits, penalty)
            attention = Softmax(masked)
            mixed = MatMul(attention, x)
            wide = MatMul(mixed, wo)
            active = Gelu(wide)
            y = Add(x, active)
        }""",
        opset=20,
        table=normal(20, 8),
        gain=np.ones(8, np.float32),
        **{name: normal(8, 8, seed=n, spread=0.25) for n, name in enumerate(("wq", "wk", "wo"))},
        one=np.float32(1),
        lowest=np.finfo(np.float32).min,
    )


def cancelling(last="y = MatMul(b, w3)", output="float[1, 8] y"):
    """The middle layer has two large weights that cancel, and leave no steps for the others."""
    first, middle = normal(8, 8), normal(8, 8, seed=1)
    first[:, 1], middle[0], middle[1] = first[:, 0], 500, -500
    return onnx_model(
        f"""(float[1, 8] x) => ({output}) {{
            [first] a = MatMul(x, w1) [middle] b = MatMul(a, w2) [last] {last}
        }}""",
        w1=first,
        w2=middle,
        w3=normal(8, 8, seed=2),
    )


def identity(size):
    """Scores that are the input, so that a test decides which class wins."""
    return onnx_model(f"(float[1, {size}] x) => (float[1, {size}] z) {{ z = Identity(x) }}")


def segmenter(dtype="float32"):
    """Many kinds of layer, among which a float one."""
    kind = {"float32": "float", "float16": "float16"}[dtype]
    weights = {
        "w1": normal(4, 3, 3, 3, spread=0.3),
        "w2": normal(4, 4, 2, 2, spread=0.4),
        "w3": normal(3, 8, 1, 1, spread=0.3),
        "slopes": normal(4, 1, 1, spread=0.3),
        "fill": np.float32(0.5),
    }
    return onnx_model(
        f"""({kind}[1, 3, 8, 8] x) => ({kind}[1, 3, 8, 9] classes, {kind}[1, 4, 4, 4] size) {{
            a = Conv<pads = [1, 1, 1, 1]>(x, w1)
            b = PRelu(a, slopes)
            c = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b)
            up = ConvTranspose<strides = [2, 2]>(c, w2)
            squashed = Tanh(up)
            larger = Resize<mode = "linear">(c, "", twice)
            joined = Concat<axis = 1>(squashed, larger)
            padded = Pad(joined, pads, fill)
            logits = Conv(padded, w3)
            classes = Softmax<axis = 1>(logits)
            size = Cos(c)
        }}""",
        twice=np.float32([1, 1, 2, 2]),
        pads=[0, 0, 0, 1, 0, 0, 0, 0],
        **{name: x.astype(dtype) for name, x in weights.items()},
    )
