"""Repairing rules over two runs, with the weights of both tied."""
