"""VeRe (Ma et al., ICSE 2024): bounds find the neuron most worth repairing, and a mini-network repairs it."""
