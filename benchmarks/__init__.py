"""Measurements of speed and memory. `make help` lists them."""

import os

# ONNX Runtime reads this when it is imported, which is later however a module here is started.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
