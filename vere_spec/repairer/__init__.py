"""Repair: methods that propose weights, and one loop that judges them."""
