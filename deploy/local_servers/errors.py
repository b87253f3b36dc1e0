"""The exception type of this package."""


class ServerError(Exception):
    """A server could not be installed, started or stopped. The message gives the remediation."""
