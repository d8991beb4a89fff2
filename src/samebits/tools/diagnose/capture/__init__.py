"""Running a model, or reading its dump, to get its tensors."""
