"""The public functions: paths in, result objects out."""
