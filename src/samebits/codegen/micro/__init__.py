"""Schedules for Cortex-M, which put small code and little memory first."""

from samebits.codegen.micro.target import DSP, MVE, MicroTarget

__all__ = ["DSP", "MVE", "MicroTarget"]
