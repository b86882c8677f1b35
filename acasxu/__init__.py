"""The ACAS Xu suite's task list, checksums and published figures."""
