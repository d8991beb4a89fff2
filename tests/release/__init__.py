"""`make release-check`: the released manual's examples give the same results today."""
