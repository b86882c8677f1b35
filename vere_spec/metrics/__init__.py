"""Measuring a repair: what it fixed and what it changed."""
