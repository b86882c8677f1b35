"""Writing certificates. Nothing here is imported unless one is asked for, and no verdict rests on it."""
