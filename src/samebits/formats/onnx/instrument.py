"""Making an ONNX file's inner tensors into outputs, for a runtime that shows nothing else."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import ValueInfoProto, helper, shape_inference

from samebits.content import Content
from samebits.errors import InputError, SamebitsError, SamebitsWarning
from samebits.formats.model import OWN_OUTPUTS, Model, fits_one_message
from samebits.formats.onnx import surgery
from samebits.ir import TensorType


def declarations(
    model: onnx.ModelProto,
    names: Sequence[str],
    read_types: Callable[[Sequence[str]], list[TensorType]],
    is_static: bool,
) -> list[ValueInfoProto]:
    """Each tensor's type and shape, which ONNX's checker and most compilers need of an output.

    ONNX infers nothing after an operator of another domain. `read_types` fills those gaps, with
    sizes that hold for every input only if the model `is_static`.
    """
    found = {name: ValueInfoProto(name=name) for name in names}
    with suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = shape_inference.infer_shapes(model).graph.value_info
        found |= {x.name: x for x in inferred if x.name in found}

    def is_known(declared: ValueInfoProto) -> bool:
        tensor = declared.type.tensor_type
        is_sized = not is_static or all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        return bool(tensor.elem_type and tensor.HasField("shape") and is_sized)

    unknown = [name for name in names if not is_known(found[name])]
    try:
        for name, tensor in zip(unknown, read_types(unknown) if unknown else ()):
            sizes = tensor.shape if is_static else [None] * tensor.rank
            inferred_kind = found[name].type.tensor_type.elem_type
            kind = inferred_kind or helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy)
            found[name] = helper.make_tensor_value_info(name, kind, sizes)
    except SamebitsError as error:
        notice = f"{unknown[0]!r} is declared without its shape, which some compilers need: {error}"
        warnings.warn(notice, SamebitsWarning, stacklevel=2)
    return list(found.values())


def with_outputs(source: Model, declared: Sequence[ValueInfoProto], folder: Path) -> Content:
    """One file, if the weights fit in it. If not, it shares the model's external data."""
    model, tensors = surgery.opened(source.content, source.path)
    fits = fits_one_message(
        len(source.content) + sum(x.stat().st_size for x in source.dependencies)
    )
    if not fits and source.path and folder.resolve() == source.path.parent.resolve():
        model = onnx.ModelProto.FromString(source.content[:])
    elif not fits:
        raise InputError(
            f"{source.name} is too large for one file. Write the copy into the same folder, where "
            "it can share the external data."
        )
    if all(entry.key != OWN_OUTPUTS for entry in model.metadata_props):
        model.metadata_props.add(key=OWN_OUTPUTS, value=str(len(source.outputs)))
    surgery.remove_named(model.graph.value_info, {x.name for x in declared}.__contains__)
    model.graph.output.extend(declared)
    return surgery.serialized(model, tensors) if fits else model.SerializeToString()
