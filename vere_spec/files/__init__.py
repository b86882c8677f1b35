"""Reading text, tables and data, and writing files atomically."""
