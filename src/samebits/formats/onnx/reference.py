"""ONNX's own reference evaluator: a reading of the specification that is not ours."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from samebits.content import Content
from samebits.ir import Array
from samebits.progress import activity

log = logging.getLogger("samebits")


@activity("running the source in ONNX's reference evaluator")
def run_reference(content: Content, runs: Sequence[Mapping[str, Array]]) -> list[list[Array]]:
    """The outputs of each run. The list is empty if the evaluator cannot run the model."""
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(content[:])
        with np.errstate(all="ignore"):
            return [list(map(np.asarray, evaluator.run(None, dict(run)))) for run in runs]
    except Exception:  # it lacks many operators and versions, and raises many kinds
        log.debug("the reference evaluator failed", exc_info=True)
        return []
