"""From a TOSA graph to kernels and a schedule. Everything here is shared by all targets."""
