"""Handles to a graph's queues, and the threads that fill them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flowstone import _native
from flowstone._convert import name_of, wrong
from flowstone._graph import names
from flowstone.errors import OutOfRangeError, _make


class Queue:
    """A queue of a session, from `Session.queue`. Threads may share it.

    An element is one value, or a tuple if the queue has several components. Calls wait as the
    graph's own ops do, until `timeout` seconds or Ctrl-C, and lose no element when they do end so.
    Iterating dequeues until the queue is closed and empty.
    """

    def __init__(self, native: _native.Queue, name: str) -> None:
        self._native, self.name = native, name
        #: The type of each component.
        self.dtypes: list[str] = native.dtypes()

    def enqueue(self, element: object, *, timeout: float | None = None) -> None:
        """Adds an element; CancelledError if the queue is closed."""
        self._native.put(self._components(element), False, timeout)

    def enqueue_many(self, elements: object, *, timeout: float | None = None) -> None:
        """Adds the rows of an array, or of an array for each component.

        If it ends early, the error says how many rows were added.
        """
        self._native.put(self._components(elements), True, timeout)

    def dequeue(self, *, timeout: float | None = None) -> Any:
        """The next element; OutOfRangeError once the queue is closed and empty."""
        return self._element(self._native.take(None, True, timeout))

    def dequeue_many(self, count: int, *, timeout: float | None = None) -> Any:
        """The next `count` elements, stacked; OutOfRangeError if it closes with fewer."""
        return self._element(self._native.take(count, True, timeout))

    def dequeue_up_to(self, count: int, *, timeout: float | None = None) -> Any:
        """Like `dequeue_many`, but the last batch may be smaller."""
        return self._element(self._native.take(count, False, timeout))

    def size(self) -> int:
        """The number of elements in it now."""
        return self._native.size()

    def is_closed(self) -> bool:
        """Whether it refuses new elements."""
        return self._native.is_closed()

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        """Ends the input. The elements that are in it can still be dequeued."""
        self._native.close(cancel_pending_enqueues)

    def __iter__(self) -> Iterator[Any]:
        while (components := self._native.take(None, True, None)) is not None:
            yield self._element(components)

    def _components(self, element: object) -> list[object]:
        if len(self.dtypes) == 1:
            return [element]
        if not isinstance(element, list | tuple) or len(element) != len(self.dtypes):
            raise wrong(f"queue '{self.name}' takes a tuple of {self.dtypes}, got {element!r:.80}")
        return list(element)

    def _element(self, components: list[Any] | None) -> Any:
        if components is None:
            message = f"queue '{self.name}' is closed and has insufficient elements"
            raise _make(OutOfRangeError.error_code, message, self.name)
        return components[0] if len(components) == 1 else tuple(components)


class QueueRunner(NamedTuple):
    """A queue, and the nodes that fill it: each runs over and over on a thread of its own."""

    queue: str
    enqueue_ops: Sequence[str]


class QueueRunners:
    """The context manager of `Session.queue_runners`.

    A queue is closed when the input of its last thread ends. Leaving the block stops the threads,
    and raises the error of the first that failed.
    """

    def __init__(self, session: _native.Session, runners: list[QueueRunner] | None) -> None:
        self._session = session
        self._runners = runners
        self._running: _native.Coordinator | None = None

    def __enter__(self) -> QueueRunners:
        given = None
        if self._runners is not None:
            given = [(name_of(queue), names(enqueue_ops)) for queue, enqueue_ops in self._runners]
        self._running = _native.Coordinator(self._session, given)
        return self

    def should_stop(self) -> bool:
        """Whether a thread has failed, or a stop was requested."""
        return self._running is None or self._running.should_stop()

    def request_stop(self) -> None:
        """Tells the threads to stop."""
        if self._running is not None:
            self._running.request_stop()

    def __exit__(self, *exception: object) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.join()
