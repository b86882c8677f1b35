"""VNN-LIB files as properties: regions, a sampler and a violation margin."""
