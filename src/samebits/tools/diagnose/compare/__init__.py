"""`diff`: comparing two sides. Start reading at `driver`, and find the rule in `verdict`.

`two_sides` sets up A and B, and `all_runners` one model under every runner. Both start an
`investigation`, which screens the inputs of `planning` or `data_set` by their outputs, and has
`layer_by_layer` examine a few. That gets the failed replays from `faults`, and puts them into words
with `findings`. `reach`, `signal_loss`, `state`, `unexercised` and `blind_outputs` supply the
evidence that `verdict` weighs.
"""
