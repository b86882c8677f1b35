"""Minimal modification: the smallest weight change that fixes given points."""
