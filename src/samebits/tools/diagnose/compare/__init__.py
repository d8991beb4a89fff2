"""`diff`: comparing two runs layer by layer."""
