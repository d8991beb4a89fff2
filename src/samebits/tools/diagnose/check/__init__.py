"""`check`: what may make a model give another answer elsewhere."""
