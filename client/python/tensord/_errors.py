"""The errors. Each also derives from the built-in that a caller would expect."""


class Error(Exception):
    """Any failure of tensord. The message names the cause and, where there is one, the cure."""

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return Exception.__str__(self)


class NotFound(Error, KeyError):
    """No such name, ticket, key, pool or file."""


class OutOfMemory(Error, MemoryError):
    """A pool, a quota, a limit or the machine is full, also after waiting for room."""


class PermissionDenied(Error, PermissionError):
    """The user lacks the right, or the tensor is read-only."""


class Timeout(Error, TimeoutError):
    """A wait for a name, a lock, other holders or a channel ran out."""


class InvalidArgument(Error, ValueError):
    """An argument or a file is wrong."""


class Unavailable(Error, ConnectionError):
    """There is no daemon to talk to, or a request can get no answer."""


class Closed(Error, EOFError):
    """The object is closed, or all senders of a receiver with `until_closed` have gone."""


class AlreadyExists(Error):
    """The name is taken."""


class Unsupported(Error):
    """This machine, build or daemon cannot do it."""


class Changed(Error):
    """A name does not have `if_revision`, or a file or a tensor under a guard without a lock changed while read."""


class Failed(Error):
    """The receiver of a request has failed it. The message is that receiver's."""


class Torn(Error):
    """A process died while writing the tensor, and it has not been rewritten since."""


BY_CODE: dict[str, type[Error]] = {
    "not_found": NotFound,
    "out_of_memory": OutOfMemory,
    "permission_denied": PermissionDenied,
    "timeout": Timeout,
    "invalid_argument": InvalidArgument,
    "unavailable": Unavailable,
    "closed": Closed,
    "already_exists": AlreadyExists,
    "unsupported": Unsupported,
    "system": Error,
    "changed": Changed,
    "failed": Failed,
}
