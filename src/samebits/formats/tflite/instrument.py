"""Making a TFLite file's inner tensors into outputs, for a runtime that shows nothing else."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from samebits.content import Content
from samebits.errors import InputError, SamebitsWarning
from samebits.formats.model import OWN_OUTPUTS
from samebits.formats.tflite.metadata import with_files_of
from samebits.formats.tflite.schema import integers, schema, text
from samebits.formats.tflite.serialization import AlignedBuffer, opened, pack
from samebits.formats.tflite.surgery import tensor_names

_MEMORY_PLAN = "OfflineMemoryAllocation"


def with_added_outputs(content: Content, names: Sequence[str]) -> Content:
    """In a signature, each gets the key `tensor_INDEX`: its name may be too long for a file's."""
    model, positions = opened(content), {name: at for at, name in enumerate(tensor_names(content))}
    main, added = model.subgraphs[0], [positions[name] for name in names]
    computed = {at for operator in main.operators or () for at in integers(operator.outputs)}
    if fixed := [name for name in names if positions[name] not in computed]:
        raise InputError(f"no operator computes {fixed[0]!r}. Choose the result of a layer.")
    metadata = {text(entry.name): entry for entry in model.metadata or ()}
    if OWN_OUTPUTS not in metadata:
        model.metadata = [
            *(model.metadata or ()),
            schema.MetadataT(OWN_OUTPUTS, len(model.buffers)),
        ]
        model.buffers.append(AlignedBuffer(np.frombuffer(b"%d" % len(main.outputs), np.uint8)))
    if _MEMORY_PLAN in metadata:
        model.metadata.remove(metadata[_MEMORY_PLAN])
        notice = "the file's memory plan would overwrite the new outputs, so it was left out."
        warnings.warn(notice, SamebitsWarning, stacklevel=2)
    main.outputs = [*integers(main.outputs), *added]
    for signature in (x for x in model.signatureDefs or () if x.subgraphIndex == 0):
        signature.outputs = list(signature.outputs or ())
        taken = {text(entry.name) for entry in (*(signature.inputs or ()), *signature.outputs)}
        for index in added:
            key = f"tensor_{index}"
            while key in taken or positions.get(key, index) != index:
                key += "_"
            signature.outputs.append(schema.TensorMapT(key, index))
    return with_files_of(content, pack(model))
