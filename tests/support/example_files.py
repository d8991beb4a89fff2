"""The files that the manual's examples name: the demo's, and stand-ins for a reader's own."""

import numpy as np
from PIL import Image

import samebits
from samebits.cli.demo.story import Story
from tests.support.decoders import VOCABULARY, byte_tokenizer, write_decoder
from tests.support.onnx_models import onnx_model
from tests.support.signature_models import accumulator
from tests.support.tflite_models import const, op, tensor, tflite_model

CLASSES = "cat", "dog", "fox"
CLASSIFIER = """(float[1,3,16,16] image) => (float[1,3] scores) {
    edges = Conv<strides = [2, 2]>(image, kernel)  active = Relu(edges)
    mean = GlobalAveragePool(active)  flat = Flatten(mean)  scores = MatMul(flat, head) }"""
VOICE = """(float[1,N] input, float[2,B,128] state, int64 sr)
    => (float[1,1] voice, float[2,B,128] next) {
    voice = ReduceMean(input)  rate = Cast<to = 1>(sr)  next = Div(state, rate) }"""
DETECTOR = """(float[1,2,8,8] features) => (float[1,2,2,2] pooled) {
    [pool] pooled = MaxRoiPool<pooled_shape = [2, 2]>(features, regions) }"""
EMBEDDER = """(int64[B,N] input_ids, int64[B,N] attention_mask, int64[B,N] token_type_ids)
    => (float[B,N,4] hidden) {
    kept = Mul(input_ids, attention_mask)  rows = Add(kept, token_type_ids)
    hidden = Gather(table, rows) }"""
ENCODER = """(int64[B,N] input_ids) => (float[B,N,4] last_hidden_state) {
    last_hidden_state = Gather(table, input_ids) }"""
PROJECTION = "(float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }"
FINDER = """(float[300,6] boxes, bool[300] sure) => (float[N,6] found) {
    found = Compress<axis = 0>(boxes, sure) }"""


def write_example_files(folder):
    """Returns the names that Python examples use without defining them."""
    Story(folder)
    write_decoder(folder / "smollm")
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    weights = const(rng.integers(-127, 128, (12, 490), np.int8), 0.001)
    operands = tensor("int8", [1, 490], 0.1, name="features"), weights, None
    spotter = tflite_model(op("FULLY_CONNECTED", operands, tensor("int8", [1, 12], 0.5)))
    operands = tensor("float32", [1, 4], name="input"), floats(4, 4), floats(4, 4), floats(4)
    state, cleaned = tensor("float32", [1, 4], isVariable=True), tensor("float32", [1, 4])
    classifier = onnx_model(CLASSIFIER, kernel=floats(8, 3, 3, 3), head=floats(8, 3))
    files = {
        **dict.fromkeys(["model.onnx", "detect.onnx"], classifier),
        **dict.fromkeys(["kws.tflite", "classify.tflite"], spotter),
        "dtln.tflite": tflite_model(op("RNN", [*operands, state], cleaned)),
        "counter.tflite": accumulator(),
        "vad.onnx": onnx_model(VOICE),
        "detector.onnx": onnx_model(DETECTOR, regions=np.float32([[0, 1, 1, 6, 6]])),
        "minilm.onnx": onnx_model(EMBEDDER, table=floats(10, 4)),
        "finder.onnx": onnx_model(FINDER),
        "decoder.onnx": onnx_model(PROJECTION, w=np.eye(32, dtype=np.float32)),
        "e5/model.onnx": onnx_model(ENCODER, table=np.eye(VOCABULARY, 4, dtype=np.float32)),
        "e5/tokenizer.json": byte_tokenizer().to_str().encode(),
        "sentences.txt": "A cat.\nUne phrase un peu plus longue, très claire.\n".encode(),
        "labels.txt": "\n".join(CLASSES).encode(),
    }
    (folder / "e5").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    pictures = (f"{part}/{name}/1.png" for part in ("calibration", "test") for name in CLASSES)
    for path in (folder / name for name in ("cat.png", *pictures)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(path)

    rows = floats(6, 3, 16, 16)
    np.savez(folder / "test.npz", x=rows, y=np.arange(6) % len(CLASSES))
    samebits.quantize(folder / "model.onnx", folder / "model.tflite", {"x": rows})
    (folder / "dump").mkdir()
    np.save(folder / "dump/image.npy", rows[:1])
    outputs = samebits.Session(folder / "model.tflite", backend="reference").run(
        {"image": rows[:1]}
    )
    np.save(folder / "dump/scores.npy", outputs["scores"])
    return {"np": np, "samebits": samebits, "x": rows[:1], "rows": rows, "frames": floats(3, 1, 4)}
