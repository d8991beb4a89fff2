"""Giving a calibrated TFLite file the other signatures and the metadata of its source."""

from __future__ import annotations

from dataclasses import replace

from samebits.content import Content
from samebits.errors import SamebitsError, support
from samebits.formats.tflite.merging import merged
from samebits.tools.convert.driver import convert_in_memory
from samebits.tools.quantize.request import QuantizeRequest
from samebits.tools.quantize.writing import QuantizedFile

_ALONE = "--signature gives one a calibrated file of its own."


def with_rest_of_source(request: QuantizeRequest, file: QuantizedFile) -> QuantizedFile:
    """The data fits only the first signature, so the others stay in float."""
    model, content, notices = request.source.model, file.content, []
    if model.other_signatures and request.signature is None:
        others = f"the other signatures ({', '.join(map(repr, model.other_signatures))})"
        try:
            content = merged(model.content, [content, *_other_graphs(request)])
        except SamebitsError as error:
            reason = " ".join(str(error).split()).rstrip(".")
            notices.append(f"{others} were left out, since {reason}. {_ALONE}")
        else:
            notices.append(f"{others} stay in float, with weights of their own. {_ALONE}")
    if model.format == request.settings.format.name and not request.settings.target:
        content, left_out = model.copy_metadata_to(content)
        notices += (
            f"the metadata entry {x!r} fits only the source, and was left out." for x in left_out
        )
    return replace(file, content=content, notices=(*file.notices, *notices))


def _other_graphs(request: QuantizeRequest) -> list[Content]:
    source, options = request.source, request.settings.conversion
    support(options.format.joiner and not options.target, "the file can have only one graph")
    shared = source.model.for_signature(None, shares_variables=True).shared_variables
    support(not shared, "they have variables that change")
    contents = []
    for key in {at: key for key, at in source.model.other_signatures.items()}.values():
        report, content = convert_in_memory(source, request.path, options, None, {}, {}, key)
        support(report.verification.passed, f"{key!r} failed its verification")
        contents.append(content)
    return contents
