"""The Backend's answers to one HTTP request are queued for its route to await."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Self

from laneway_abi.protocol.answers import Answer, Failed, Started, is_last
from laneway_abi.protocol.requests import Call, StreamRequest, Ticket
from laneway_daemon.backend import Backend, Caller, Handle

_CONGESTED_ANSWERS = 512  # unsent, because the client is not reading


class AnswerQueue:
    """This submits the requests of one HTTP call to the Backend, and queues their answers.

    `Relay` uses it in a `with` block, and leaving that cancels the requests still open. Their ids
    must be their indexes. A `Started` answer is not queued: its ticket goes into `tickets`.
    """

    def __init__(
        self, backend: Backend, caller: Caller, requests: Sequence[StreamRequest | Call]
    ) -> None:
        self.tickets: dict[int, Ticket] = {}
        self._count = len(requests)
        self._open: dict[int, Handle] = {}
        self._handles: list[Handle] = []
        self._answers: deque[Answer] = deque()
        self._answer_arrived = asyncio.Event()
        self._paused = False
        try:
            for request in requests:
                self._handles.append(backend.submit(request, caller, self._receive))
                self._open[request.id] = self._handles[-1]
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Stop the requests that are still open. Their last answers still come."""
        for handle in self._open.values():
            handle.cancel()

    @property
    def pending(self) -> bool:
        """Return whether any answer is still to come, or still to be taken."""
        return bool(self._open or self._answers)

    def spell(self, token: int) -> bytes:
        """Return a token's bytes in the requests' model."""
        return self._handles[0].spell(token)

    async def wait_until_admitted(self) -> None:
        """Wait until every request has its ticket, and raise the error of any that is refused."""
        while len(self.tickets) < self._count:
            await self._answer_arrived.wait()
            self._answer_arrived.clear()
            for answer in self._answers:
                _raise_if_failed(answer)

    async def take(self) -> list[Answer]:
        """Wait for at least one answer, and remove and return all that are queued.

        Paused requests are resumed. A `Failed` answer is raised as its error, but only once the
        answers before it have been returned.
        """
        self._set_paused(False)
        while not self._answers:
            await self._answer_arrived.wait()
            self._answer_arrived.clear()
        answers = [_raise_if_failed(self._answers.popleft())]
        while self._answers and not isinstance(self._answers[0], Failed):
            answers.append(self._answers.popleft())
        return answers

    def _receive(self, answer: Answer, fds: Sequence[int] = ()) -> None:
        """Queue an answer from the Backend, or store the ticket of a `Started` one.

        The requests are paused once more than `_CONGESTED_ANSWERS` answers are queued.
        """
        if isinstance(answer, Started):
            self.tickets[answer.id] = answer.ticket
        else:
            self._answers.append(answer)
        if is_last(answer):
            del self._open[answer.id]
        self._answer_arrived.set()
        if len(self._answers) > _CONGESTED_ANSWERS:
            self._set_paused(True)

    def _set_paused(self, paused: bool) -> None:
        """Pause every open request, or let them all go on."""
        if paused != self._paused:
            self._paused = paused
            for handle in self._open.values():
                handle.pause(paused)


def _raise_if_failed(answer: Answer) -> Answer:
    """Return an answer unchanged, or raise its error if it is a `Failed`."""
    if isinstance(answer, Failed):
        raise answer.to_error()
    return answer
