"""The numba engine: bounds for dense ReLU networks with few free inputs."""
