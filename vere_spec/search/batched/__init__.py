"""Branch and bound on batches of subproblems, in torch."""
