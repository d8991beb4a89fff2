"""What is decided on the TOSA graph, before any kernel is written."""
