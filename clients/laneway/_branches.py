"""Follows the branches of a reply under a controller, through forks and backtracking."""

from dataclasses import dataclass, field, replace

from laneway_abi.protocol.answers import Chunk, Steering
from laneway_abi.protocol.records import FinishReason


@dataclass
class Branch:
    """One branch's reply, whole: it includes what came before its fork. Its log does not."""

    number: int = 0
    parent: int | None = None
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    reasoning: str = ""
    log: str = ""
    finish_reason: FinishReason = "cancelled"


class Branches:
    def __init__(self) -> None:
        self.all = {0: Branch()}
        self.storage: dict[str, bytes] = {}

    def add(self, chunk: Chunk, steering: Steering) -> None:
        number, parent = steering.branch, steering.parent
        if parent is not None:
            source = self.all[parent]
            self.all[number] = replace(
                source, number=number, parent=parent, tokens=list(source.tokens), log=""
            )
        branch = self.all[number]
        branch.tokens[len(branch.tokens) - steering.backtrack :] = chunk.tokens
        branch.text = _edited(branch.text, steering.erased, chunk.text)
        branch.reasoning = _edited(branch.reasoning, steering.erased_reasoning, chunk.reasoning)
        branch.log += steering.log
        branch.finish_reason = steering.finish_reason or branch.finish_reason
        for write in steering.writes:
            kept = self.storage.get(write.name, b"") if write.append else b""
            self.storage[write.name] = kept + write.value


def _edited(text: str, erased: int, added: str) -> str:
    return text[: len(text) - erased] + added
