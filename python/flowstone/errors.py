"""Exceptions with the names, codes and constructor of those in `tf.errors`."""

from typing import ClassVar


class OpError(Exception):
    """A failure with one of TensorFlow's status codes.

    `node_def` and `op` are there for code that raises these itself. Flowstone passes None, and
    sets `node_name` if a node failed.
    """

    error_code: ClassVar[int]
    node_name: str | None = None

    def __init__(self, node_def: object, op: object, message: str) -> None:
        super().__init__(node_def, op, message)
        self.node_def, self.op, self.message = node_def, op, message

    def __str__(self) -> str:
        return self.message


class CancelledError(OpError):
    """The run was cancelled, or its session was closed."""

    error_code = 1


class UnknownError(OpError):
    """No other code fits."""

    error_code = 2


class InvalidArgumentError(OpError):
    """A graph, attribute or input is wrong in itself."""

    error_code = 3


class DeadlineExceededError(OpError):
    """A timeout passed."""

    error_code = 4


class NotFoundError(OpError):
    """A file, node or resource does not exist."""

    error_code = 5


class AlreadyExistsError(OpError):
    """Something to be created exists."""

    error_code = 6


class PermissionDeniedError(OpError):
    """The graph or the process may not touch a file."""

    error_code = 7


class ResourceExhaustedError(OpError):
    """Memory, disk or a stated limit ran out."""

    error_code = 8


class FailedPreconditionError(OpError):
    """The state is not ready, as with an uninitialised variable."""

    error_code = 9


class AbortedError(OpError):
    """Concurrent work got in the way."""

    error_code = 10


class OutOfRangeError(OpError):
    """The input has ended, as when a queue is closed and empty."""

    error_code = 11


class UnimplementedError(OpError):
    """The op or feature is not supported."""

    error_code = 12


class InternalError(OpError):
    """An invariant is broken."""

    error_code = 13


class UnavailableError(OpError):
    """A retry may succeed."""

    error_code = 14


class DataLossError(OpError):
    """Stored data is truncated or corrupt."""

    error_code = 15


class UnauthenticatedError(OpError):
    """Credentials are missing."""

    error_code = 16


_BY_CODE = {kind.error_code: kind for kind in OpError.__subclasses__()}


class ArgumentError(InvalidArgumentError, ValueError, TypeError):
    """A name or a value does not fit the graph. TensorFlow raises any of the three bases."""


def _make(code: int | None, message: str, node_name: str | None = None) -> OpError:
    """The exception for a status code, or with None, for a wrong argument."""
    error = (ArgumentError if code is None else _BY_CODE[code])(None, None, message)
    error.node_name = node_name
    return error
