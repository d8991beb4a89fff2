import pytest

from tests.tools.compile import samples


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "classifier.tflite"
    path.write_bytes(samples.classifier())
    return path
