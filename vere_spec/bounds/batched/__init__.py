"""The torch engine: batched bounds for any supported graph, on CPU or GPU."""
