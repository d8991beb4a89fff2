"""The portable kernels of the less common operators. Importing this package registers them."""
