"""The tests, and the long checks that the Makefile runs as programs."""

import os

# ONNX Runtime reads this when it is imported, which is later however a module here is started.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
