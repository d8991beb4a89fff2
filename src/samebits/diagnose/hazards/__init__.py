"""The kinds of hazard that `check` looks for."""
