"""Schedules for Cortex-M, which put small code and little memory first."""
