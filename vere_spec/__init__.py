"""Check an ONNX network against VNN-LIB properties, repair its weights, and prove the repair."""

__version__ = "0.1.0"
