"""Naming the cause of a difference in one layer, and proving it.

`replay` tests whether a subgraph reproduces the other side's values, within a `tolerance`. If it
does not, `search` asks each cause in `table` to propose edits of each `candidate` node. An edit
that makes the replay pass proves its cause. The other modules each hold a family of causes, except
that `rounding_rules` names the harmless differences.
"""
