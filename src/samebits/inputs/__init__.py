"""Getting tensors into a model: checking arrays, and reading them from files."""
