"""Failures that the command line reports in one line, without a traceback."""

import errno


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause and the fix."""


class UnreadableImage(UserError):
    """One file can't be used as an image. Callers may go on with the others."""


class Diverged(UserError):
    """The loss or the weights stopped being finite."""


class Busy(UserError):
    """Another process is writing to the same folder."""


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
