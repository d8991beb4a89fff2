"""How weights are stored: in which type, and in which order."""
