"""The errors that are not faults in vere-spec itself."""


class InputError(ValueError):
    """Bad usage or input. The message gives the file, the place and the cause; the command line exits with 2."""


class OutOfTime(Exception):
    """The time limit passed before a command had any result. The command line exits with 3."""

    def __init__(self) -> None:
        super().__init__("time ran out before there was a result, and no model was written; try a longer --timeout")
