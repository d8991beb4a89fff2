"""A seeded mutation fuzzer for the readers."""
