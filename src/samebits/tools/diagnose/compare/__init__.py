"""`diff`: comparing two runs layer by layer. Start reading at `driver`.

`two_sides` runs and aligns A and B, and `all_runners` runs one model under every runner. Both call
`layer_by_layer`, which gets the faulty layers from `faults`, puts them into words with `findings`,
and adds the errors that `layer_errors` and `outputs` measure.
"""
