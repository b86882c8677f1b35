"""The ACAS Xu properties and the demo's files."""
