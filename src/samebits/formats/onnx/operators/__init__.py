"""How each ONNX operator is read. Importing a module registers its operators."""

from samebits.formats.onnx.operators import arithmetic, linear, pooling, quantized, shapes

__all__ = ["arithmetic", "linear", "pooling", "quantized", "shapes"]
