"""The falsifier and the provers: a model and a property in, a verdict out."""
