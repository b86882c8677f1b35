"""The auditor: it checks a certificate against a model and properties, and shares no code with the prover."""
