"""The Backend's answers to one HTTP request, as something to await."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Self

from laneway_abi.protocol.answers import Answer, Failed, Started, is_last
from laneway_abi.protocol.requests import Call, StreamRequest, Ticket
from laneway_daemon.backend import Backend, Caller, Handle

_CONGESTED_ANSWERS = 512  # unsent, because the client is not reading


class Replies:
    """The requests' ids are their indexes. Leaving the `with` block cancels those still open."""

    def __init__(
        self, backend: Backend, caller: Caller, requests: Sequence[StreamRequest | Call]
    ) -> None:
        self.tickets: dict[int, Ticket] = {}
        self._count = len(requests)
        self._open: dict[int, Handle] = {}
        self._handles: list[Handle] = []
        self._answers: deque[Answer] = deque()
        self._news = asyncio.Event()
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
        for handle in self._open.values():
            handle.cancel()

    @property
    def pending(self) -> bool:
        return bool(self._open or self._answers)

    def spell(self, token: int) -> bytes:
        return self._handles[0].spell(token)

    async def admitted(self) -> None:
        """Raises any refusal, so that it can have a status of its own."""
        while len(self.tickets) < self._count:
            await self._news.wait()
            self._news.clear()
            for answer in self._answers:
                _raise_if_failed(answer)

    async def take(self) -> list[Answer]:
        """All that has come, and at least one. What came before a failure is given before it."""
        self._pause(False)
        while not self._answers:
            await self._news.wait()
            self._news.clear()
        answers = [_raise_if_failed(self._answers.popleft())]
        while self._answers and not isinstance(self._answers[0], Failed):
            answers.append(self._answers.popleft())
        return answers

    def _receive(self, answer: Answer, fds: Sequence[int] = ()) -> None:
        if isinstance(answer, Started):
            self.tickets[answer.id] = answer.ticket
        else:
            self._answers.append(answer)
        if is_last(answer):
            del self._open[answer.id]
        self._news.set()
        if len(self._answers) > _CONGESTED_ANSWERS:
            self._pause(True)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            for handle in self._open.values():
                handle.pause(paused)


def _raise_if_failed(answer: Answer) -> Answer:
    if isinstance(answer, Failed):
        raise answer.to_error()
    return answer
