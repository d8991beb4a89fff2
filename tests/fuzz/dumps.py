"""Damaged dumps, in each container that `diff MODEL@dump:FOLDER` reads.

No damage may clear a faulty device. Nor may a sound one be blamed for a file that is missing, stray
or cut short, as when a transfer stops early.
"""

import io
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import samebits
from samebits.inputs.files import npz_bytes
from samebits.runners.litert import LiteRt
from tests.fuzz.damage import damage_bytes
from tests.fuzz.kind import Kind
from tests.support.onnx_models import onnx_model
from tests.tools.diagnose import networks
from tests.tools.diagnose.test_command import without_bias

WORDS = b"nan -inf 1e999 1e-99999 0x 0x7fffffffffffffffffff 99999999999999999999 ( = , # \xff\xfe"
STRAYS = ["log.txt", ".DS_Store", "old/notes", "7777.bin", "output_99.npy", "x~.npz", "²", "%.pb"]


@dataclass(frozen=True)
class Capture:
    """`is_unchanged` if every value that its files still hold is what the device wrote."""

    model: bytes
    files: dict
    is_faulty: bool
    is_unchanged: bool = True


def in_floats(is_faulty):
    rng = np.random.default_rng(0)
    x, w, b = (rng.standard_normal(shape, "f4") for shape in ((1, 4, 4, 4), (4, 4), 4))
    graph = (
        "(float[1,4,4,4] x) => (float[1,4,4,4] y) { p = Conv(x, w, b) t = Tanh(p) y = Conv(t, w) }"
    )
    p = np.einsum("oi,nihw->nohw", w, x) + (0 if is_faulty else b[:, None, None])
    y = np.einsum("oi,nihw->nohw", w, np.tanh(p))
    return onnx_model(graph, w=w[..., None, None], b=b), {"x": x, "p": p, "t": np.tanh(p), "y": y}


def in_int8(is_faulty):
    model = networks.as_int8()
    names = [f"t_{name}" for name in ("stem", "dw", "mix", "head", "scores")]
    device = LiteRt(without_bias(model) if is_faulty else model, kernels="reference", watch=names)
    device.run({"x": networks.PIXELS})
    return model, {"t_pixels": networks.PIXELS, **device.watched()}


def saved_by(save, x, **options):
    save(content := io.BytesIO(), x, **options)
    return content.getvalue()


CONTAINERS = {
    "npy": partial(saved_by, np.save),
    "bin": np.ndarray.tobytes,
    "dat": np.ndarray.tobytes,
    "pb": lambda x: onnx.numpy_helper.from_array(x).SerializeToString(),
    "txt": lambda x: saved_by(np.savetxt, x.ravel(), fmt="%.7g"),
    "csv": lambda x: saved_by(np.savetxt, x.reshape(-1, x.shape[-1]), fmt="%.6f", delimiter=","),
}


def captured(device, is_faulty, suffix):
    model, tensors = device(is_faulty)
    if suffix == "npz":
        return Capture(model, {"all.npz": npz_bytes(tensors)}, is_faulty)
    files = {f"{name}.{suffix}": CONTAINERS[suffix](x) for name, x in tensors.items()}
    return Capture(model, files, is_faulty)


def originals():
    for suffix in (*CONTAINERS, "npz"):
        for device in (in_floats, in_floats, in_int8):  # the first is much faster
            yield from ((suffix, partial(captured, device, x, suffix)) for x in (False, True))


def cut_short(name, content, rng):
    """A half and a quarter are the sizes of other types. Text loses whole lines."""
    kept = content[
        : rng.choice([0, len(content) // 2, len(content) // 4, rng.randrange(len(content))])
    ]
    return kept[: kept.rfind(b"\n") + 1] if name.endswith(("txt", "csv")) else kept


def changed(content, rng):
    at = rng.randrange(min(len(content), rng.choice([128, 1 << 20])))  # a header is at the start
    match rng.randrange(4):
        case 0:
            return content[:at] + rng.choice(WORDS.split()) + content[at + rng.randrange(9) :]
        case 1:
            return content * 2
        case 2:
            return damage_bytes(content[: at + 8], rng) + content[at + 8 :]
    return damage_bytes(content, rng)


class Dumps(Kind):
    def damage(self, original, rng):
        files = dict(original.files)
        content = files.pop(name := rng.choice(sorted(files)))
        match rng.randrange(8):
            case 0:  # the file is lost
                pass
            case 1:
                files |= {name: content, rng.choice(STRAYS): rng.choice([b"", content[:40]])}
            case 2 | 3:
                files[name] = cut_short(name, content, rng)
            case 4:
                files[str(Path(name).with_suffix(f".{rng.choice([*CONTAINERS, 'npz'])}"))] = content
            case _:
                return replace(
                    original, files=files | {name: changed(content, rng)}, is_unchanged=False
                )
        return replace(original, files=files)

    def use(self, damaged):
        with tempfile.TemporaryDirectory() as folder:
            self.save(damaged, Path(folder))
            report = samebits.diff(f"{folder}/model@dump:{folder}/dump")
            report.write_html(f"{folder}/page.html")
        text = str(report)
        if damaged.is_faulty:
            assert report.verdict in ("diverged", "inconclusive"), f"a fault passed: {text}"
        elif damaged.is_unchanged:
            assert report.verdict != "diverged", f"a sound device was blamed: {text}"

    def save(self, damaged, path):
        (path / "dump").mkdir(parents=True, exist_ok=True)
        (path / "model").write_bytes(damaged.model)
        for name, content in damaged.files.items():
            (path / "dump" / name).parent.mkdir(exist_ok=True)
            (path / "dump" / name).write_bytes(content)


DUMPS = Dumps("dump", 0.1, originals)
