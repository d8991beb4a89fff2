"""Schedules and text for OpenCL devices. `runtime/gpu` is the host that runs them."""
