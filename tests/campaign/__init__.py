"""The soundness campaign: random graphs and formulas, and the oracles that judge our verdicts on them."""
