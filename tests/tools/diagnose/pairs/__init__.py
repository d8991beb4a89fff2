"""Judges `samebits diff` on pairs of files that other people's tools made: `make pairs`.

Nothing here imports samebits. `build` makes the pairs and `score` runs the command on them.
"""
