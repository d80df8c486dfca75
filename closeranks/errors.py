class Error(Exception):
    """The base of the library's own errors."""


class Mismatch(Error):
    """The ranks made different collective calls."""


class Unrecoverable(Error):
    """A replacement cannot be brought level, so the gang has to restart. Programs never see this."""


class BadCommand(Error):
    """The words that name a job's program make no sense."""
