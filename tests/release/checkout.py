"""The released version's own files, from the repository's history."""

import os
import shutil
import subprocess
import sys

from tests.support.paths import ROOT

RELEASE = "c465fa2"


def unpack_release(work):
    subprocess.run(["git", "archive", "-o", work / "release.tar", RELEASE], cwd=ROOT, check=True)
    shutil.unpack_archive(work / "release.tar", work / "release", filter="data")
    return work / "release"


def python(*arguments, folder, path):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, check=True)
