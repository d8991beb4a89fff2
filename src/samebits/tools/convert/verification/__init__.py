"""Comparing a converted file with its source, each in a runtime that is not ours."""
