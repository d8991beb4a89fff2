"""The story that `samebits demo` tells, and the model that it is told about."""
