"""One package or module for each command, named as the command is."""
