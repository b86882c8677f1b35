"""How large a property may be. Each limit lies above the competition's files and keeps reading under 2 GB."""

MAX_PARENTHESES = 10_000_000
MAX_TOKENS = 1_000_000
"""A run of plain declarations or bounds counts as one."""
MAX_OPEN_PARENTHESES = 50_000
MAX_NESTING = 100
"""An `and`, `or` or `+` directly inside the same operator adds no level."""
MAX_TERMS = 2_000_000
"""Steps of exact arithmetic: about four for each comparison that is no plain bound."""
MAX_VARIABLES = 1_000_000
MAX_BRANCHES = 200_000
"""Once `and` is multiplied out over `or`: input regions in all, and clauses of one output condition."""
MAX_STEPS = 5_000_000
"""Atoms copied while multiplying out."""
MAX_NUMBERS = 100_000_000
"""Entries in the arrays of the normal form."""
MAX_DIGITS = 2_000
MAX_MONOMIALS, MAX_DEGREE = 10_000, 16
"""Distinct products of variables in a file, and the factors in one."""
