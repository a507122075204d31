"""A client sends these messages to a daemon. docs/protocol.md is their reference."""

import datetime
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from laneway_abi.protocol.options import ControllerId, Count, KeepAlive, Options, Priority, TokenId
from laneway_abi.protocol.records import EngineSetting, WeightType

MAX_TOKENS = 2**20  # in a list; with these, no frame holds up the daemon's loop for long
MAX_MESSAGES = 4096
MAX_PARTS = 256
MAX_INPUTS = 2048  # to rerank, or to embed at any width
MAX_NARROW_INPUTS, MAX_VECTOR_VALUES = 2**15, 2**23  # more may be embedded, within both of these
MAX_QUERY_CHARACTERS = 2**15  # a query is tokenized again with each document

TokenList = Annotated[list[TokenId], Meta(max_length=MAX_TOKENS)]
Prompt = str | TokenList
Name = Annotated[str, Meta(min_length=1, max_length=200)]
Label = Annotated[str, Meta(max_length=200)]


class Hello(Struct, tag="hello"):
    """A client sends this first on a new connection, to name the protocol version that it speaks.

    A proxy may also name the `tenant` and `client` that it acts for. Those only divide up the
    proxy's own Unix user, and cannot claim another's rights.
    """

    protocol: int
    tenant: Label = ""  # has a prefix cache of its own
    client: Label = ""  # connections that name the same one count as one, for fairness


class TextPart(Struct, frozen=True):
    """This is one item of a chat message's `content`, where that is a list and not a string."""

    type: Literal["text"]
    text: str


def join_parts(texts: Iterable[str]) -> str:
    """Join one chat message's non-empty text parts with newlines, as llama.cpp and vLLM do."""
    return "\n".join(filter(None, texts))


def join_paragraphs(texts: Iterable[str | None]) -> str:
    """Join the texts of chat messages with blank lines, and skip any that is empty or None."""
    return "\n\n".join(filter(None, texts))


class Function(Struct, frozen=True):
    """This part of a `ToolCall` has the name of the tool and the arguments, as JSON text."""

    name: str
    arguments: str  # JSON


class ToolCall(Struct, frozen=True):
    """This record is one complete call that the model made to a tool, in OpenAI's shape."""

    function: Function
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """This is one chat message, from the system, the user, the assistant or a tool."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Meta(max_length=MAX_PARTS)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=MAX_PARTS)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        """Return the content as one string, whether it was given whole, in parts or not at all."""
        if isinstance(self.content, list):
            return join_parts(part.text for part in self.content)
        return self.content or ""


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class Ticket(Struct, frozen=True):
    """A ticket holds what the daemon settled for a request, such as its prompt's tokens and seed.

    The client gets it in `Started`. Sent back in `Resume`, it lets any daemon with the same
    fingerprint go on with the reply.
    """

    fingerprint: str
    prompt: TokenList
    prompt_characters: Count
    seed: Count
    max_tokens: Count
    revision: Count = 0  # of the conversation, for a turn
    date: datetime.date | None = None  # that the template saw; older clients and turns lack it
    dropped_messages: Count = 0  # or files, under the option `truncate`


class Resume(Struct, frozen=True):
    """This field of a request that is sent again says how much of the reply the client already has.

    The daemon then goes on from the ticket, and sends only the rest.
    """

    ticket: Ticket
    reply: TokenList
    characters: Count  # of text delivered
    reasoning_characters: Count = 0
    mark: Count = 0  # of the last chunk, under a controller; `reply` is then empty


class Request(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """This is the base of every message that a client sends to the daemon after `Hello`.

    The client picks `id`, and each answer repeats it.
    """

    id: Count


class StreamRequest(Request, kw_only=True):
    """This is the base of `Generate`, `Chat` and `Turn`, the requests whose replies are streamed.

    The daemon answers with `Started`, any number of `Chunk`s, and then `Finished` or `Failed`.
    """

    options: Options = Options()
    resume: Resume | None = None


class SourceFile(Struct, frozen=True):
    """This is a piece of another file, which a model reads before it fills in the middle."""

    text: str
    filename: str = ""


class Generate(StreamRequest, tag="generate"):
    """This request continues a raw prompt, or with a `suffix` fills in what lies between them."""

    prompt: Prompt
    suffix: str | None = None
    files: Annotated[list[SourceFile], Meta(max_length=MAX_PARTS)] = []


class Chat(StreamRequest, tag="chat"):
    """This request asks for the assistant's next message in a chat."""

    messages: Messages
    context: TokenList = []  # an earlier chat's prompt and reply, which the messages follow


class Turn(StreamRequest, tag="turn"):
    """This request streams the reply to a user's message in a conversation, and stores them both.

    `turn_id` lets the daemon recognise the same request when it is sent again.
    """

    conversation: Name
    turn_id: Name
    message: str


class Cancel(Request, tag="cancel"):
    """This message stops the open request that has the same `id`."""


class ReleaseRows(Request, tag="release_rows"):
    """A client sends this once it has read the logits of a reply's first `count` tokens.

    Their slots in the logits ring can then be reused. It gets no answer.
    """

    count: Count


class Score(Request, tag="score"):
    """This request asks for the log-probability of each of a prompt's tokens after the first."""

    prompt: Prompt
    model: str | None = None
    priority: Priority = "normal"


class InputsRequest(Request, kw_only=True):
    """This is the base of `Embed` and `Rerank`, which give one result for each of many inputs."""

    model: str | None = None
    priority: Priority = "normal"
    truncate: bool = False  # an input over the model's length is cut, and not refused
    first_index: Count = 0  # of its first input, in a list that takes several requests
    keep_alive: KeepAlive | None = None


class Embed(InputsRequest, tag="embed"):
    """This request asks for the vector of each input, which is a text or its tokens."""

    inputs: Annotated[list[Prompt], Meta(max_length=MAX_NARROW_INPUTS)]
    prompt: Label | None = None  # the name of one of the model's own, to put before each text
    dimensions: Annotated[int, Meta(ge=1)] | None = None  # keep only this many
    normalize: bool | None = None  # None does as the model's checkpoint says


class Rerank(InputsRequest, tag="rerank"):
    """This request asks how well each document suits a query."""

    query: Annotated[str, Meta(max_length=MAX_QUERY_CHARACTERS)]
    documents: Annotated[list[str], Meta(max_length=MAX_INPUTS)]
    top_n: Count | None = None
    max_document_tokens: Annotated[int, Meta(ge=1)] | None = None  # the rest of one is left out


class ListModels(Request, tag="list_models"):
    """This request asks for a summary of every model, and loads none."""

    offers: bool = False  # for a caller who may manage, add the models of local Ollama stores
    wait: bool = False  # for the models in the daemon's settings that it is still downloading


class ShowModel(Request, tag="show_model"):
    """This request asks for the details of one model, and does not load it."""

    model: str


class LoadModel(Request, tag="load_model"):
    """This request loads a model. With a `keep_alive` of 0, it unloads it once it is idle."""

    model: str
    keep_alive: KeepAlive | None = None


class ManageRequest(Request):
    """This is the base of the requests that only those who manage the daemon may send."""


class PullModel(ManageRequest, tag="pull_model"):
    """This request downloads and packs a model, and adds it to the library.

    The daemon answers with any number of `Progress` reports, and then `Pulled` or `Failed`.
    """

    source: Annotated[str, Meta(min_length=1, max_length=4096)]  # or a model's name, to update it
    name: Name | None = None
    weights: WeightType | None = None
    engine: EngineSetting | None = None
    token: Annotated[str, Meta(pattern=r"^[!-~]{1,4096}\Z")] | None = None  # for this download


class CopyModel(ManageRequest, tag="copy_model"):
    """This request adds a model to the library under another name, with the same settings."""

    model: str
    target: Name


class StopModel(ManageRequest, tag="stop_model"):
    """This request unloads a model, now or as soon as its open requests have ended."""

    model: str


class RemoveModel(ManageRequest, tag="remove_model"):
    """This request takes a model out of the library, and deletes what only that model needed."""

    model: str


class Prune(ManageRequest, tag="prune"):
    """This request deletes the downloads and packed weights that no model needs."""

    dry_run: bool = False
    prompts: bool = False  # it empties the disk cache instead


class Reload(ManageRequest, tag="reload"):
    """This request has the daemon read its models and its API keys again."""

    keys: str | None = None  # the text of a key file that the daemon itself may not read


class Tokenize(Request, tag="tokenize"):
    """This request asks for the tokens of a raw prompt."""

    text: str
    model: str | None = None
    add_special: bool = True  # such as a BOS, if the tokenizer adds one
    parse_special: bool = True  # the text of a control token becomes that token


class CountTokens(Request, tag="count_tokens"):
    """This request counts the tokens of a chat's prompt, even if that is over the context."""

    messages: Messages
    options: Options = Options()


class RenderChat(CountTokens, tag="render_chat"):
    """This request asks for the text of a chat's prompt."""


class Detokenize(Request, tag="detokenize"):
    """This request asks for the text of some tokens."""

    tokens: TokenList
    model: str | None = None


class GetVocabulary(Request, tag="vocabulary"):
    """This request asks for the bytes of every token of a model."""

    model: str | None = None


class GetStatus(Request, tag="status"):
    """This request asks for the daemon's status."""


class UploadController(Request, tag="upload_controller"):
    """This request uploads the bytes of a controller's WebAssembly module from `offset` on.

    The module has `size` bytes in all, and may take several requests. The answer is `Uploaded`.
    """

    controller: ControllerId
    size: Count
    offset: Count
    data: bytes


class ListConversations(Request, tag="list_conversations"):
    """This request asks for the names of the caller's conversations."""


class ConversationRequest(Request):
    """This is the base of the requests that open, read, copy, clear or delete a conversation."""

    conversation: Name


class OpenConversation(ConversationRequest, tag="open_conversation"):
    """This request creates a conversation if it is new, and sets its system prompt if given."""

    system: str | None = None


class GetHistory(ConversationRequest, tag="history"):
    """This request asks for a conversation's messages."""


class ForkConversation(ConversationRequest, tag="fork_conversation"):
    """This request copies a conversation to the name `target`.

    `fork_id` lets the daemon recognise the same request when it is sent again.
    """

    target: Name
    fork_id: Name


class ClearConversation(ConversationRequest, tag="clear_conversation"):
    """This request removes a conversation's turns, and keeps its system prompt."""


class DeleteConversation(ConversationRequest, tag="delete_conversation"):
    """This request removes a conversation."""


StoreRequest = (
    ListConversations
    | OpenConversation
    | GetHistory
    | ForkConversation
    | ClearConversation
    | DeleteConversation
)
ModelCall = Score | Tokenize | CountTokens | RenderChat | Detokenize | GetVocabulary
Inquiry = GetStatus | ListModels | ShowModel  # these are answered whatever the daemon's state
Management = PullModel | CopyModel | StopModel | RemoveModel | Prune | Reload
Call = (
    ModelCall | Embed | Rerank | LoadModel | Inquiry | Management | UploadController | StoreRequest
)
AnyRequest = Generate | Chat | Turn | Cancel | ReleaseRows | Call
