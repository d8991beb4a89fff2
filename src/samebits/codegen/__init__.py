"""From a TOSA graph to a program of kernels. The modules at this level serve all targets."""
