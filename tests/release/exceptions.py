"""The results of the released examples that may differ today.

Each table maps the start of an example to patterns of its fields.
"""

from fnmatch import fnmatch

MISSING = "(missing)"

# Times, prose, and the sizes and counts of what the compiler makes. They must still be reported.
DESCRIPTIONS = {
    "samebits bench": "json.*seconds json.peers.*.ratio json.kernels* json.gpu.*",
    "samebits compile": "json.files.* json.*.arena json.weights json.flash json.ram json.stack",
    "samebits convert": "json.bytes json.operators.* json.verification.method",
    "samebits inspect": "json.*kernels json.arena json.weights json.ir.*",
}

# Each has its row in CHANGELOG.md.
CHANGES = {
    # It tries several generated inputs.
    "samebits diff": "json.*.error.* json.layers.*.alone.* json.layers.*.accumulated.* "
    "json.findings.*.channel_errors.* json.findings.*.parameters* json.notes.0",
    "samebits diff model.tflite@litert @gpu": "json.verdict json.findings",
    "samebits diff model.tosa@cpu": "json.layers.*_tensor",
    "samebits compile": "json.files.src/*",
    "samebits inspect model.tflite --backend gpu": "json.gpu.same_bits",
    "samebits run detector.onnx --fallback": "json.fallback",
    # `quantize` writes other bytes.
    "samebits quantize": "models.* json.layers.* json.errors.*",
    "report = samebits.quantize": "models.*",
    "samebits eval": "json.results.1.agreement.* json.notices",
}


def may_differ(example, field, value):
    return _lists(CHANGES, example, field) or (
        value != MISSING and _lists(DESCRIPTIONS, example, field)
    )


def _lists(table, example, field):
    patterns = " ".join(x for start, x in table.items() if example.startswith(start)).split()
    return any(fnmatch(field, pattern) for pattern in patterns)
