from properties import write_property

__all__ = ["write_property"]
