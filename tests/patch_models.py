from models import random_layers, run, save_dense, save_graph

__all__ = ["random_layers", "run", "save_dense", "save_graph"]
