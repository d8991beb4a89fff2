import sys
from pathlib import Path

import pytest

from tests.formats.onnx import node_suite

DATA = Path(sys.prefix, "onnx-1.21/onnx/backend/test/data/node")
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="`make test` fetches onnx 1.21's tests")


@needs_data
@pytest.mark.parametrize("options", [[], pytest.param(["--batches"], marks=pytest.mark.slow)])
def test_onnx_1_21(options):
    assert node_suite.main(["--data", str(DATA), *options]) == 0


@pytest.mark.slow
def test_the_installed_onnx():
    assert node_suite.main([]) == 0
