"""What can go wrong. Each message names the cause and the remedy."""


class Error(Exception):
    """Any of farlane's errors."""


class FailedError(Error):
    """It failed in a way that no other error names."""


class InvalidError(Error, ValueError):
    """An argument, an address or a setting makes no sense, or is over its limit."""


class OutOfRangeError(Error, ValueError):
    """A range passes the end, or is not aligned. Nothing was changed."""


class TimedOutError(Error, TimeoutError):
    """The time ran out."""


class UnreachableError(Error, ConnectionError):
    """Nobody answered at the address. A request that fails so may have taken effect."""


class ClosedError(Error, ConnectionError):
    """The connection has ended, or the object was closed."""


class RefusedError(Error, PermissionError):
    """The peer, a credential or the rights do not allow it."""


class RevokedError(Error):
    """The region was revoked, or its owner has restarted."""


class FencedError(Error):
    """The volume has had a newer token."""


class LeaseEndedError(Error):
    """The lease ended, and with it every lock of the client."""


class NotFoundError(Error, FileNotFoundError):
    """Nothing has that name."""


class ExistsError(Error, FileExistsError):
    """Something has that name already."""


class BusyError(Error):
    """Another is using it."""


class FullError(Error, OSError):
    """A disk, a pool or a quota has no room."""


class DamagedError(Error):
    """A file is damaged, foreign or from a later release."""


class WritesLostError(Error, OSError):
    """Writes that were not yet durable may be gone."""


class ForkedError(Error):
    """The object belongs to the parent of this process."""


class SystemCallError(Error, OSError):
    """The kernel refused; see `errno`."""
