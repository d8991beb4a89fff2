"""One module for each command, which defines a function of its own name."""
