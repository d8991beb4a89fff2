"""Rewrites that several writers share, for what file formats cannot express."""
