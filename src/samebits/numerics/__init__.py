"""Arithmetic, written once: a scalar language, and the rules and functions expressed in it."""
