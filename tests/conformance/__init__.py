"""Arm's TOSA conformance suite. Run it with `make conformance`."""
