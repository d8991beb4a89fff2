"""The rule for the verdict: the outputs have the last word, and a pass needs evidence.

1. `diverged` if there is a fault. That is a runner that fails, inputs or outputs that do not pair
   up, a mismatch of a layer that explains the outputs (`weighing`, with `propagation`), a fault of
   `state`, or outputs that are far apart though each layer only rounds (`signal_loss`).
2. Otherwise `inconclusive` if a fault could be hiding: the outputs say nothing (`blind_outputs`),
   or the files differ somewhere that no input brought to the outputs (`unexercised`).
3. Otherwise `identical` if the outputs were equal on every input, and else `rounding`.

Each of those modules adds to one `evidence`.
"""
