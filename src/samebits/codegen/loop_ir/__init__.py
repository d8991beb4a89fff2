"""The loop IR, in which kernels are written, with its analyses, its vectoriser and its printer."""
