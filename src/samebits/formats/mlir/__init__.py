"""MLIR's TOSA dialect, which samebits writes as text."""
