"""From a TOSA graph to a program of kernels. Nothing here may change a bit of its results.

Each part imports only from those listed below it.

    opencl, micro   schedules for GPUs, and for Cortex-M
    cpu             schedules for processors with caches and vectors
    source          a program as C
    binding         the table that computes a program's sizes for each call
    program         the driver: fuses, schedules, prints, and lists the instructions
    repeats         finds groups whose kernels have been made already
    operators       the plain form of each operator, which schedules must match
    graph           rewrites of the TOSA graph, and fusion into groups
    memory          where tensors and weights lie
    loop_ir         indices and statements, and their vectoriser and printer
    constants       the types and the orders in which weights are stored
"""
