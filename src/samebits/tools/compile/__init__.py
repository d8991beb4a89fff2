"""`samebits compile`: models as a C library, with its sources, for some platform."""
