"""The client follows the branches of a reply under a controller, through forks and backtracks."""

from dataclasses import dataclass, field, replace

from laneway_abi.protocol.answers import Chunk, Steering
from laneway_abi.protocol.records import FinishReason


@dataclass
class Branch:
    """This entry of `Result.branches` is one of the replies that a controller made by forking.

    Its `text`, `tokens` and `reasoning` are whole: they include what came before the fork. Its
    `log` has only what the controller printed on this branch. `parent` is the `number` of the
    branch that it was forked from, or None for the first.
    """

    number: int = 0
    parent: int | None = None
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    reasoning: str = ""
    log: str = ""
    finish_reason: FinishReason = "cancelled"


class Branches:
    """This rebuilds every fork of a controller's reply, and its variables, from streamed chunks.

    `PendingStream` feeds it, and puts `all` and `storage` in the `Result`.
    """

    def __init__(self) -> None:
        self.all = {0: Branch()}
        self.storage: dict[str, bytes] = {}

    def add(self, chunk: Chunk, steering: Steering) -> None:
        """Apply a chunk to the `Branch` that it names: fork, backtrack, append, set variables."""
        number, parent = steering.branch, steering.parent
        if parent is not None:
            source = self.all[parent]
            self.all[number] = replace(
                source, number=number, parent=parent, tokens=list(source.tokens), log=""
            )
        branch = self.all[number]
        branch.tokens[len(branch.tokens) - steering.backtrack :] = chunk.tokens
        branch.text = _erase_and_append(branch.text, steering.erased, chunk.text)
        branch.reasoning = _erase_and_append(
            branch.reasoning, steering.erased_reasoning, chunk.reasoning
        )
        branch.log += steering.log
        branch.finish_reason = steering.finish_reason or branch.finish_reason
        for write in steering.writes:
            kept = self.storage.get(write.name, b"") if write.append else b""
            self.storage[write.name] = kept + write.value


def _erase_and_append(text: str, erased: int, added: str) -> str:
    """Return `text` without its last `erased` characters, and with `added` at its end."""
    return text[: len(text) - erased] + added
