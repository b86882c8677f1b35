"""The one error that users cause."""


class InputError(ValueError):
    """Bad usage or input. The message gives the file, the place and the cause; the command line exits with 2."""
