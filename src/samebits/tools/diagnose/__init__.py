"""`diff` and `check`: where and why two runtimes disagree, and where they might.

`diff` runs its two sides, A and B (`capture`), aligns their layers (`graph`), replays each layer
alone (`compare`), and edits a layer that fails until it gives the other side's values (`causes`).
`instrument`, in `capture`, gets tensors off a device.
Each of compare, check, causes, capture, graph and report imports only from those after it.
"""
