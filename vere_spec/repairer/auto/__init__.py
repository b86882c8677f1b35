"""The default method: the least change in behaviour that can be proved."""
