"""An embedder's or a reranker's inputs are tokenized as sentence-transformers tokenizes them."""

from array import array

from tokenizers import CompiledTokenizer, Truncation

from laneway_abi.errors import ContextExceeded, InvalidRequest
from laneway_abi.processes.plans import InputMarks
from laneway_daemon.text.messages import EncodedInputs, EncodeInputs

_NOT_ITS_OWN = (
    "these token ids are not as this model's tokenizer gives them, with the markers that it puts "
    "around a text, so their vector would be wrong. Send text instead: LangChain's "
    "OpenAIEmbeddings does that with check_embedding_ctx_length=False"
)


def encode_inputs(tokenizer: CompiledTokenizer, task: EncodeInputs) -> EncodedInputs:
    """Return each input's tokens and marks, or raise an error that names the first bad input."""
    encoded, markers = EncodedInputs([], []), _markers_around(tokenizer)
    first_pooled = 0
    if task.prefix and not task.pooling.pools_prompt:
        first_pooled = len(_tokenize(tokenizer, task, "")[0]) - len(markers[1])
    for index, given in enumerate(task.inputs, task.first_index):
        field = f"{task.field}[{index}]"
        if isinstance(given, str):
            tokens, second_text = _tokenize(tokenizer, task, given)
        else:
            tokens, second_text = _check_tokens(given, markers, task, field), 0
        if len(tokens) > task.limit:
            what = "it has" if task.query is None else "with the query it has"
            raise ContextExceeded.of_field(
                field,
                f"{what} {len(tokens)} tokens, and the model takes {task.limit}; shorten it, or "
                "set truncate",
            )
        if not tokens:
            raise InvalidRequest.of_field(field, "it is empty; this model needs at least one token")
        if max(tokens) >= task.vocabulary:
            raise InvalidRequest.of_field(
                field, f"the token {max(tokens)} is outside the vocabulary of {task.vocabulary}"
            )
        encoded.tokens.append(array("I", tokens).tobytes())
        encoded.marks.append(InputMarks(second_text, first_pooled))
    return encoded


def _tokenize(tokenizer: CompiledTokenizer, task: EncodeInputs, text: str) -> tuple[list[int], int]:
    """Return the tokens of a text or its pair, and where a pair's second text starts, or 0."""
    case = str.lower if task.pooling.lower_case else str
    text = case(task.prefix + text)
    query = None if task.query is None else case(task.query)
    truncation = Truncation(task.limit) if task.truncate else None
    if query is not None and task.max_document_tokens:
        longest = len(tokenizer.encode((query, ""))) + task.max_document_tokens
        if longest <= task.limit:
            truncation = Truncation(longest, "only_second")
    encoding = tokenizer.encode(text if query is None else (query, text), truncation=truncation)
    types = encoding.type_ids
    return encoding.ids, types.index(1) if 1 in types else 0


def _markers_around(tokenizer: CompiledTokenizer) -> tuple[list[int], list[int]]:
    """Return the tokens that a tokenizer puts before every text, and those that it puts after."""
    markers, marked = tokenizer.encode("").ids, tokenizer.encode("a").ids
    before = next((n for n, marker in enumerate(markers) if marked[n] != marker), len(markers))
    return markers[:before], markers[before:]


def _check_tokens(
    tokens: list[int], markers: tuple[list[int], list[int]], task: EncodeInputs, field: str
) -> list[int]:
    """Return an input that was given as token ids, cut if the task allows, with its last markers.

    Only those markers tell the model's own ids from another tokenizer's, so raise InvalidRequest
    for ids without them.
    """
    before, after = markers
    ends = tokens[: len(before)] + tokens[len(tokens) - len(after) :]
    if not ends or ends != before + after:
        raise InvalidRequest.of_field(field, _NOT_ITS_OWN)
    if task.prefix:
        raise InvalidRequest.of_field("prompt", "it can go only before a text, not token ids")
    if task.truncate and len(tokens) > task.limit:
        return tokens[: max(task.limit - len(after), 0)] + after
    return tokens
