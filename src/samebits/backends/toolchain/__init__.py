"""Turning generated C into something that runs: the compiler, and the cache of its results."""
