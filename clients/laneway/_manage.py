"""The `laneway` command sends the library's requests through a `Client`'s connection."""

from collections import deque
from collections.abc import Callable
from typing import Any

from laneway._replies import PendingRequest
from laneway._requests import build_request
from laneway._sync import Client, wait_until
from laneway_abi.protocol.answers import Answer, Progress
from laneway_abi.protocol.requests import Request


class _PendingWork(PendingRequest):
    """This tracks a request that may report its progress before its last answer."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.unread: deque[Progress] = deque()

    def accept(self, answer: Answer, take_fd: Callable[[], int]) -> None:
        """Queue a report of progress, or store the last answer."""
        if isinstance(answer, Progress):
            self.unread.append(answer)
        else:
            super().accept(answer, take_fd)


def call(
    client: Client,
    kind: type[Request],
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **fields: object,
) -> Any:
    """Send a request of this `kind`, and return its last answer or raise its error."""
    connection = client._connection
    connection.submit(pending := _PendingWork(build_request(kind, None, **fields)))
    try:
        while pending.outcome is None or pending.unread:
            wait_until(connection, pending, lambda: pending.unread)
            while pending.unread:
                on_progress(pending.unread.popleft())
    finally:
        connection.cancel(pending)  # if the wait was interrupted
    return pending.answer()


def may_manage(client: Client) -> bool:
    """Return whether the daemon lets this client manage its models."""
    return client._connection.may_manage
