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
    """These limits bound the time, memory, forks and output of one request's controller.

    The daemon makes them from its `--controller-*` settings, and sends them in `Compile` and
    `Start`.
    """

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
        """Return the milliseconds that a controller may take to decide one step before it fails."""
        return self.step_ms * (self.late_steps + 1)


class Spawn(Struct, frozen=True):
    """The daemon sends this to have the spawner fork a new controller process.

    It comes with the socket over which that process then gets `Compile`, `BuildTrie` or `Start`.
    """

    protocol: int


class Compile(Struct, frozen=True, tag=True):
    """The daemon sends this to have a controller process compile WebAssembly to machine code.

    It comes with the descriptor of a file to write the code to. The answer is `Written`.
    """

    wasm: bytes
    limits: Limits


class BuildTrie(Struct, frozen=True, tag=True):
    """The daemon sends this to have a controller process build a prefix tree of a vocabulary.

    It comes with the descriptor of a file to write the tree to. The answer is `Written`.
    """

    token_bytes: list[bytes]
    eos_token: int


class Start(Struct, frozen=True, tag=True):
    """The daemon sends this to start a request's WebAssembly controller on the prompt.

    It comes with three descriptors: the machine code, the vocabulary's trie, and the ring for token
    masks. The answer is `Prompted`.
    """

    limits: Limits
    argument: bytes
    prompt: list[int]
    eos_tokens: list[int]  # the guest sees each of these as the first of them
    masks: RingShape


class Change(Struct, frozen=True, array_like=True):
    """This entry of a `Round` tells a controller what the last step did to one branch of a reply.

    `backtrack` tokens were removed, and then `tokens` were appended. `sampled` is the token that
    was drawn, or None if none was.
    """

    branch: int
    backtrack: int = 0
    tokens: list[int] = []
    sampled: int | None = None


class Round(Struct, frozen=True, tag=True):
    """The daemon sends this to have a controller decide the next step of each unfinished branch.

    A branch is one fork of the reply. The answer is `Decided`. The message also frees the ring's
    slots that hold the token masks of the round before.
    """

    changes: list[Change]


class Tokenized(Struct, frozen=True, tag=True):
    """The daemon sends this to answer a controller's `Tokenize` with the text's tokens."""

    tokens: list[int]


class Splice(Struct, frozen=True):
    """A controller's edit to a reply removes `backtrack` tokens, and then appends `ff_tokens`.

    It applies if the drawn token is in `when_sampled`, or always if that is empty.
    """

    when_sampled: list[TokenId]
    backtrack: Count
    ff_tokens: list[TokenId]


class Choice(Struct, frozen=True, array_like=True):
    """This is a controller's decision on how one branch of a reply goes on in the next step.

    With a `mask`, a token is drawn from those that it allows, and the first of `splices` that
    matches edits the reply. Without one, nothing is drawn, and there is exactly one splice.
    """

    branch: int
    mask: RingRef | None
    allows_eos: bool
    temperature: TemperatureValue | None
    splices: list[Splice]


class Outcome(Struct, frozen=True, array_like=True):
    """This entry of `Decided` holds what a controller decided, logged and stored for one branch.

    A branch is one fork of the reply. With no `choices` it ends, and each `Choice` after the first
    forks a new one.
    """

    branch: int
    choices: list[Choice]
    log: str
    writes: list[StorageWrite]


class Written(Struct, frozen=True, tag=True):
    """A controller process sends this once it has written the file for `Compile` or `BuildTrie`."""


class Prompted(Struct, frozen=True, tag=True):
    """A controller process answers `Start` with this: the prompt, as the controller rewrote it.

    It also carries what the controller logged and stored while it started.
    """

    prompt: list[TokenId]
    log: str
    writes: list[StorageWrite]


class Decided(Struct, frozen=True, tag=True):
    """A controller process answers a `Round` with this: an `Outcome` for each branch in it."""

    outcomes: list[Outcome]


class Tokenize(Struct, frozen=True, tag=True):
    """A controller process sends this to have the daemon tokenize text, and awaits `Tokenized`."""

    text: str


class Failure(Struct, frozen=True, tag=True):
    """A controller process sends this, in place of an answer, to say why it cannot go on.

    If a branch of the reply is at fault, it has that branch's number and unsent log.
    """

    reason: str
    branch: int = 0
    log: str = ""


Order = Compile | BuildTrie | Start | Round | Tokenized
Report = Written | Prompted | Decided | Tokenize | Failure
