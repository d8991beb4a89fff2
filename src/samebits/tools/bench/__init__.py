"""Measuring speed: of samebits, of its peers, and of the processor."""
