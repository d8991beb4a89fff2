"""Forms of the digit LSTM from TensorFlow's converter: tensorflow_models.py FORM WEIGHTS TARGET

This runs as a script in onnx2tf's environment, which has TensorFlow.
"""

import runpy
import sys
from pathlib import Path

import tensorflow as tf

ROWS = tf.TensorSpec((1, 28, 28), name="rows")
ROW = tf.TensorSpec((1, 28), name="row")


class Reader(tf.Module):
    def __init__(self, weights):
        self.weights = {name: tf.constant(value.T) for name, value in weights.items()}
        self.h = tf.Variable(tf.zeros((1, 20)), name="h")
        self.c = tf.Variable(tf.zeros((1, 20)), name="c")
        self.history = tf.Variable(tf.zeros((1, 560)), name="history")

    def cell(self, row, h, c):
        gates = row @ self.weights["input"] + h @ self.weights["recurrent"] + self.weights["bias"]
        i, f, g, o = tf.split(gates, 4, axis=1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c

    def classify(self, history):
        logits = history @ self.weights["dense"] + self.weights["dense_bias"]
        return {"scores": tf.nn.softmax(logits)}

    @tf.function(input_signature=[ROWS])
    def unrolled(self, rows):
        h = c = tf.zeros((1, 20))
        history = []
        for row in tf.unstack(rows, axis=1):
            h, c = self.cell(row, h, c)
            history.append(h)
        return self.classify(tf.concat(history, 1))

    @tf.function(input_signature=[ROWS])
    def loop(self, rows):
        h = c = tf.zeros((1, 20))
        history = tf.TensorArray(tf.float32, 28, element_shape=(1, 20))
        for index in tf.range(28):
            h, c = self.cell(tf.gather(rows, index, axis=1), h, c)
            history = history.write(index, h)
        return self.classify(tf.reshape(history.stack(), (1, 560)))

    @tf.function(input_signature=[ROW])
    def variables(self, row):
        h, c = self.cell(row, self.h, self.c)
        history = tf.concat([self.history[:, 20:], h], 1)
        self.h.assign(h)
        self.c.assign(c)
        self.history.assign(history)
        return self.classify(history)

    @tf.function(input_signature=[ROW])
    def embed(self, row):
        return {"embedding": tf.tanh(row @ (self.weights["input"] / 2) + self.weights["bias"] / 2)}


def main(form, weights_file, target):
    read = runpy.run_path(Path(__file__).with_name("digit_lstm.py"))["weights"]
    reader = Reader(read(weights_file))
    function, _, precision = form.partition("_")
    if function == "signatures":
        signatures = {"classify": reader.unrolled, "embed": reader.embed}
    else:
        signatures = {"serving_default": getattr(reader, function)}
    tf.saved_model.save(reader, "saved_model", signatures)
    converter = tf.lite.TFLiteConverter.from_saved_model("saved_model")
    if precision:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    Path(target).write_bytes(converter.convert())


if __name__ == "__main__":
    main(*sys.argv[1:])
