"""The messages between a daemon and the processes that run controllers.

The daemon hands the spawner one end of a socket pair for each task, and the spawner forks.
"""

from msgspec import Struct

from laneway_abi.protocol.options import Count, Heat, TokenId
from laneway_abi.protocol.records import StorageWrite
from laneway_abi.shared_memory.references import RingRef, RingShape

REPORT_LIMIT_BYTES = 2**26  # of a frame from a controller's process


class Limits(Struct, frozen=True):
    step_ms: int
    late_steps: int
    init_ms: int
    compile_s: float
    memory_bytes: int
    forks: int
    table_elements: int
    stack_bytes: int
    log_bytes: int
    storage_bytes: int
    timer_ns: int

    @property
    def call_ms(self) -> int:
        """The longest that one step may take."""
        return self.step_ms * (self.late_steps + 1)


class Spawn(Struct, frozen=True):
    protocol: int


class Compile(Struct, frozen=True, tag=True):
    """Comes with a descriptor to write the machine code to."""

    wasm: bytes
    limits: Limits


class BuildTrie(Struct, frozen=True, tag=True):
    """Comes with a descriptor to write the trie to."""

    token_bytes: list[bytes]
    eos_token: int


class Start(Struct, frozen=True, tag=True):
    """Comes with descriptors: the machine code, the trie, and the ring for masks."""

    limits: Limits
    argument: bytes
    prompt: list[int]
    eos_tokens: list[int]  # the guest knows them all as the first
    masks: RingShape


class Change(Struct, frozen=True, array_like=True):
    """What the last step did to a branch."""

    branch: int
    backtrack: int = 0
    tokens: list[int] = []
    sampled: int | None = None


class Round(Struct, frozen=True, tag=True):
    """One step of every branch that goes on, in order. It releases the last round's masks."""

    changes: list[Change]


class Tokenized(Struct, frozen=True, tag=True):
    tokens: list[int]


class Splice(Struct, frozen=True):
    when_sampled: list[TokenId]
    backtrack: Count
    ff_tokens: list[TokenId]


class Choice(Struct, frozen=True, array_like=True):
    """What one branch is to do. Without a mask, it has one splice."""

    branch: int
    mask: RingRef | None
    allows_eos: bool
    temperature: Heat | None
    splices: list[Splice]


class Outcome(Struct, frozen=True, array_like=True):
    """Of one branch's step. No choices end it, and those after the first are new branches."""

    branch: int
    choices: list[Choice]
    log: str
    writes: list[StorageWrite]


class Written(Struct, frozen=True, tag=True):
    pass


class Prompted(Struct, frozen=True, tag=True):
    prompt: list[TokenId]
    log: str
    writes: list[StorageWrite]


class Decided(Struct, frozen=True, tag=True):
    outcomes: list[Outcome]


class Tokenize(Struct, frozen=True, tag=True):
    text: str


class Failure(Struct, frozen=True, tag=True):
    reason: str
    branch: int = 0
    log: str = ""


Order = Compile | BuildTrie | Start | Round | Tokenized
Report = Written | Prompted | Decided | Tokenize | Failure
