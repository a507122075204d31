"""What a request has received so far is kept, so that it can go on at another daemon."""

from msgspec.structs import replace

from laneway_abi.protocol.answers import Answer, Chunk, Started
from laneway_abi.protocol.requests import Request, Resume, Ticket


class ResumeState:
    """This collects what a request has received, so that it can resume if its daemon dies.

    Give each answer to `record`. `next_request` then returns what to send to the next daemon.
    """

    def __init__(self, request: Request) -> None:
        self.ticket: Ticket | None = None
        self.reply = Chunk(request.id, "", [])  # all the chunks, joined
        self._request = request
        self._mark = 0  # it takes the place of `reply` where chunks can take tokens back

    def record(self, answer: Answer) -> None:
        """Keep the ticket of a `Started`, add a `Chunk` to `reply`, and ignore any other answer.

        Of a chunk under a controller, only its `steering.mark` is kept.
        """
        if isinstance(answer, Started):
            self.ticket = answer.ticket
        elif isinstance(answer, Chunk) and answer.steering:
            self._mark = answer.steering.mark
        elif isinstance(answer, Chunk):
            self.reply.extend(answer)

    def next_request(self) -> Request:
        """Return the request with its `resume` field filled in, or as it was if no ticket came."""
        if not self.ticket:
            return self._request
        had = self.reply
        resume = Resume(self.ticket, had.tokens, len(had.text), len(had.reasoning), self._mark)
        return replace(self._request, resume=resume)
