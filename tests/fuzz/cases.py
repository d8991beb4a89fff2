"""Damaged ONNX, TFLite and TOSA files, each made from its number alone."""

import functools
import random
import struct
import tempfile
from pathlib import Path

import onnx

import samebits
from tests.support.random_onnx import RandomOnnx

FORMATS = ("onnx", "tflite", "tosa")
ORIGINALS = 12
EDGES = [0, 1, 2, 3, 5, 127, 128, 255, 256, 65535, 2**20, 2**31 - 1, -1, -2, -128, -(2**31)]


@functools.cache
def original(kind, seed):
    content = RandomOnnx(seed, quantized=seed % 2, steps=4).content
    if kind == "onnx":
        return content
    with tempfile.TemporaryDirectory() as folder:
        samebits.convert(content, path := Path(folder) / f"model.{kind}")
        return path.read_bytes()


def damage_bytes(content, rng):
    data, at = bytearray(content), rng.randrange(len(content))
    match rng.randrange(8):
        case 0:
            del data[max(at, 8) :]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2 | 3:
            data[at] = rng.choice(EDGES) & 0xFF
        case 4:
            other = rng.randrange(len(data))
            data[at : at + 4] = data[other : other + 4]
        case _:  # FlatBuffers keeps its sizes, indices and offsets in aligned 32-bit words
            data[at & ~3 : (at & ~3) + 4] = struct.pack("<i", rng.choice(EDGES))
    return bytes(data)


def damage_graph(content, rng):
    """Most damaged protobufs do not even parse. These do."""
    model = onnx.ModelProto.FromString(content)
    node, other = rng.choice(model.graph.node), rng.choice(model.graph.node)
    tensor = rng.choice(model.graph.initializer)
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice(sorted(s.name for s in onnx.defs.get_all_schemas()))
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(
                ["", tensor.name, *other.output]
            )
        case 2:
            del node.input[rng.randrange(len(node.input) + 1) :]
        case 3 if node.attribute:
            attribute = rng.choice(node.attribute)
            values = [*attribute.ints[rng.randrange(2) :], rng.choice(EDGES)][rng.randrange(2) :]
            value = rng.choice([values or [0], rng.choice(EDGES), 0.5, "text"])
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))
        case 4:
            tensor.data_type = rng.randrange(25)
        case 5:
            tensor.raw_data = damage_bytes(tensor.raw_data or b"\0", rng)
        case _:
            rng.choice(model.graph.input[0].type.tensor_type.shape.dim).dim_value = rng.choice(
                EDGES
            )
    return model.SerializeToString()


def case(number):
    rng, kind = random.Random(number), FORMATS[number % len(FORMATS)]
    content = original(kind, rng.randrange(ORIGINALS))
    damage = damage_graph if kind == "onnx" and rng.random() < 0.7 else damage_bytes
    for _ in range(rng.choice([1, 1, 2, 4])):
        content = damage(content, rng)
    return content
