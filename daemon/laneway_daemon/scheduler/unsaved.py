"""The scheduler notes which sequences the disk cache may want, and for whose sake."""

from dataclasses import dataclass

from laneway_abi.protocol.options import Priority
from laneway_daemon.scheduler.job import Job

LEAST_TOKENS = 256  # a shorter prefix is not worth the disk's wear


@dataclass(eq=False, slots=True)
class Unsaved:
    """This describes the request that computed or used a sequence, and how much of it to save."""

    priority: Priority
    conversation: str
    arrived_s: float
    length: int  # the most tokens to save
    is_likely: bool  # or it is a checkpoint at no particular place
    saved: int = 0  # how many of them have been on disk

    @classmethod
    def of(cls, job: Job, length: int, *, is_likely: bool = True) -> "Unsaved | None":
        """Return the note for a job's first `length` tokens, or None if they are not worth saving.

        Of a background request, only what an earlier prompt had too is worth it. A request that
        scores its prompt could never use it.
        """
        if job.priority == "background" and not job.conversation:
            length = min(length, job.repeated_tokens)
        if length < LEAST_TOKENS or job.score_from or job.settings.marks:
            return None
        return cls(job.priority, job.conversation, job.arrived_s, length, is_likely)
