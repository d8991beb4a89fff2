"""Runs the examples of the released manual with the release and with this checkout, and compares.

Exit statuses, printed text, arrays, every field of a command's JSON, and the outputs of the models
that it writes must be the release's, except as `exceptions.py` lists. Then `compile` must accept
each folder that the release wrote.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.release.checkout import python, unpack_release
from tests.release.exceptions import MISSING, may_differ
from tests.support.command import samebits
from tests.support.paths import ROOT

_WRITE_EXAMPLE_FILES = """
import pathlib, sys, numpy
from tests.support.example_files import write_example_files
names = write_example_files(pathlib.Path())
numpy.savez(sys.argv[1], **{k: x for k, x in names.items() if isinstance(x, numpy.ndarray)})
"""


def results_of(page, checkout, work, name):
    folder = shutil.copytree(work / "files", work / name / page.stem)
    (results := folder.with_suffix(".results")).mkdir()
    arguments = "-m", "tests.release.record", page, work / "names.npz", results
    python(*arguments, folder=folder, path=[checkout / "src", ROOT])
    found = json.loads((results / "results.json").read_bytes())
    for result in found:
        result["models"] = {name: outputs_of(path) for name, path in result["models"].items()}
    return found


def outputs_of(model):
    done = samebits("run", model, "--backend", "reference", "--json")
    assert done.status == 0, done.stderr
    return {output["name"]: output["hash"] for output in done.json["outputs"]}


def differences(old, new, field=""):
    """Yields each field of `old` that `new` changes or lacks. `new` may have more."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(value, new.get(key, MISSING), f"{field}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for at, pair in enumerate(zip(old, new)):
            yield from differences(*pair, f"{field}.{at}")
    elif old != new:
        yield field.removeprefix("."), old, new


def compare(page, release, work):
    """Returns whether the page's results are the release's."""
    olds, news = results_of(page, release, work, "old"), results_of(page, ROOT, work, "new")
    unexpected = [
        f"  {old['example']}\n    {field}: {was!s:.200} is now {now!s:.200}"
        for old, new in zip(olds, news, strict=True)
        for field, was, now in differences(old, new)
        if not may_differ(old["example"], field, now)
    ]
    print(f"{page.name}: {len(olds)} example(s)", *unexpected, sep="\n", flush=True)
    return not unexpected


def recompiles(folder, model):
    """A library's folder is replaced without a complaint, and the user's file in it stays."""
    (notes := folder / "notes.txt").write_text("mine")
    done = samebits("compile", model, "--target", "c", "-o", folder)
    print(f"compile over the release's {folder.parent.name}/{folder.name}", done.stderr, flush=True)
    return done.status == 0 and notes.read_text() == "mine"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help="such as running.md. By default, all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="samebits-") as name:
        work = Path(name)
        release = unpack_release(work)
        (files := work / "files").mkdir()
        path = [release / "src", release]
        python("-c", _WRITE_EXAMPLE_FILES, work / "names.npz", folder=files, path=path)
        pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
        passed = [
            compare(page, release, work)
            for page in pages
            if page.name in options.pages or not options.pages
        ]
        for manifest in sorted(work.glob("old/*/*/samebits.json")):
            passed.append(recompiles(manifest.parent, files / "kws.tflite"))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
