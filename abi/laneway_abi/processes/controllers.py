"""These messages pass between a daemon and the processes that run controllers.

The daemon hands the spawner one end of a socket pair for each task, and the spawner forks. Over
that pair the daemon sends orders, and the task's process answers with reports.
"""

from msgspec import Struct

from laneway_abi.protocol.options import Count, TemperatureValue, TokenId
from laneway_abi.protocol.records import StorageWrite
from laneway_abi.shared_memory.references import RingRef, RingShape

REPORT_LIMIT_BYTES = 2**26  # of a frame from a controller's process


class Limits(Struct, frozen=True):
    """Limits bound the time, memory and output of one request's controller."""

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
        """Return the longest that one step of a guest may take."""
        return self.step_ms * (self.late_steps + 1)


class Spawn(Struct, frozen=True):
    """This message asks the spawner to fork a task's process. It comes with the task's socket."""

    protocol: int


class Compile(Struct, frozen=True, tag=True):
    """This order compiles a module. It comes with a descriptor to write the machine code to."""

    wasm: bytes
    limits: Limits


class BuildTrie(Struct, frozen=True, tag=True):
    """This order builds a vocabulary's trie. It comes with a descriptor to write the trie to."""

    token_bytes: list[bytes]
    eos_token: int


class Start(Struct, frozen=True, tag=True):
    """This order starts a request's first guest on the prompt.

    It comes with three descriptors: the machine code, the trie, and the ring for masks.
    """

    limits: Limits
    argument: bytes
    prompt: list[int]
    eos_tokens: list[int]  # the guest sees each of these as the first of them
    masks: RingShape


class Change(Struct, frozen=True, array_like=True):
    """A change tells a guest what the last step did to its branch's tokens."""

    branch: int
    backtrack: int = 0
    tokens: list[int] = []
    sampled: int | None = None


class Round(Struct, frozen=True, tag=True):
    """A round asks for one step of each live branch in turn. It releases the last round's masks."""

    changes: list[Change]


class Tokenized(Struct, frozen=True, tag=True):
    """This order answers a Tokenize report with the text's tokens."""

    tokens: list[int]


class Splice(Struct, frozen=True):
    """A splice takes back `backtrack` tokens, and then appends the forced tokens `ff_tokens`.

    It applies if the drawn token is in `when_sampled`, or always if that is empty.
    """

    when_sampled: list[TokenId]
    backtrack: Count
    ff_tokens: list[TokenId]


class Choice(Struct, frozen=True, array_like=True):
    """A choice tells one branch to draw under a mask, to splice its tokens, or both.

    Without a mask, it has exactly one splice.
    """

    branch: int
    mask: RingRef | None
    allows_eos: bool
    temperature: TemperatureValue | None
    splices: list[Splice]


class Outcome(Struct, frozen=True, array_like=True):
    """An outcome is the result of one guest's step.

    An outcome with no choices ends the branch, and each choice after the first starts a new one.
    """

    branch: int
    choices: list[Choice]
    log: str
    writes: list[StorageWrite]


class Written(Struct, frozen=True, tag=True):
    """This report says that the machine code or the trie has been written to its file."""


class Prompted(Struct, frozen=True, tag=True):
    """This report answers Start with the prompt as the controller wants it."""

    prompt: list[TokenId]
    log: str
    writes: list[StorageWrite]


class Decided(Struct, frozen=True, tag=True):
    """This report answers a Round with the outcome of each branch's step."""

    outcomes: list[Outcome]


class Tokenize(Struct, frozen=True, tag=True):
    """This report asks the daemon to tokenize text for a guest, which waits for the answer."""

    text: str


class Failure(Struct, frozen=True, tag=True):
    """This report says why a controller cannot go on, with the log of the branch at fault."""

    reason: str
    branch: int = 0
    log: str = ""


Order = Compile | BuildTrie | Start | Round | Tokenized
Report = Written | Prompted | Decided | Tokenize | Failure
