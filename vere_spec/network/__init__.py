"""ONNX files as networks: import, evaluation, replay in onnxruntime, and writing weights back."""
