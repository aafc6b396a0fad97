"""The one exception that stands for bad input rather than a bug."""


class Refusal(Exception):
    """Names a cause that the user can mend. The command line prints it and exits with status 2."""
