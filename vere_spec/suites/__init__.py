"""Batches of instances: workers, resuming, and the ACAS Xu suite."""
