"""The course of a `diff`. Start reading at `driver`.

`two_sides` sets up A and B, with `matching`, and `all_runners` one model under every runner. Each
screens the outputs and then starts an `investigation`. `other_sizes` repeats that where both files
leave a size free, and `signatures` for each entry point. `failures`, `surroundings`, `next_round`
and `repro` add to the finished report.
"""
