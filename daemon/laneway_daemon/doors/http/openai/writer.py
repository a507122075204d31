"""A completion is written with its choices, why each ended, and the usage."""

import secrets
import time
from collections.abc import Iterator

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Chunk, Finished
from laneway_abi.protocol.records import Usage
from laneway_abi.protocol.requests import Chat
from laneway_daemon.doors.http.answer_queue import AnswerQueue
from laneway_daemon.doors.http.openai.choices import (
    ChatChoiceWriter,
    ChoiceWriter,
    TextChoiceWriter,
)
from laneway_daemon.doors.http.openai.conventions import cache_details
from laneway_daemon.doors.http.openai.errors import openai_error
from laneway_daemon.doors.http.openai.requests import CompletionRequest
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.segments import chunk_of
from laneway_daemon.doors.http.translation.writers import DATA_EVENTS, Writer


class CompletionWriter(Writer):
    """This formats the response of /v1/chat/completions or /v1/completions, whole or streamed.

    A `ChoiceWriter` formats each reply in `choices`, and this adds the id, the model and `usage`.
    """

    framing = DATA_EVENTS

    def __init__(self, asked: CompletionRequest, queue: AnswerQueue) -> None:
        self._asked = asked
        self._usages: dict[int, Usage] = {}
        self._calling: set[int] = set()  # the choices that hold a tool call
        self._choices: list[ChoiceWriter] = []
        for request in asked.requests:
            logprobs = request.options.logprobs is not None
            tokens = queue.tickets[request.id].prompt
            self._choices.append(
                ChatChoiceWriter(queue.spell, logprobs)
                if isinstance(request, Chat)
                else TextChoiceWriter(
                    queue.spell, logprobs, request.prompt, tokens, echo=asked.echo
                )
            )
        chat = isinstance(asked.requests[0], Chat)
        self._common_fields = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * asked.stream if chat else "text_completion",
            "created": int(time.time()),
            "model": asked.requests[0].options.model,
            "system_fingerprint": queue.tickets[0].fingerprint,
        }

    def events(self, answer: Answer) -> Iterator[Json]:
        """Yield the events to stream for one answer to any of the requests.

        With `include_usage`, an event with the token counts follows once every reply has ended.
        """
        no_usage = {"usage": None} if self._asked.include_usage else {}
        for choice in self._choices[answer.id].events(*self._take_answer(answer)):
            yield {**self._common_fields, "choices": [choice], **no_usage}
        if self._asked.include_usage and len(self._usages) == len(self._choices):
            yield {**self._common_fields, "choices": [], "usage": self._usage_fields()}

    def failure(self, error: Error) -> Json:
        """Return the event that reports an error."""
        return openai_error(error)

    def whole(self, answers: list[Answer]) -> Json:
        """Return the body of an unstreamed completion, with `choices` in order and `usage`."""
        wholes, choices = [Chunk(index, "", []) for index in range(len(self._choices))], {}
        for answer in answers:
            chunk, finish_reason = self._take_answer(answer)
            wholes[answer.id].extend(chunk)
            if finish_reason:
                choices[answer.id] = self._choices[answer.id].whole(
                    wholes[answer.id], finish_reason
                )
        return {
            **self._common_fields,
            "choices": [choices[index] for index in sorted(choices)],
            "usage": self._usage_fields(),
        }

    def _take_answer(self, answer: Answer) -> tuple[Chunk, str | None]:
        """Return an answer's chunk and OpenAI's `finish_reason`, which is None until `Finished`.

        It also records the reply's token counts, and whether the reply has called a tool.
        """
        if (chunk := chunk_of(answer)).tool_calls:
            self._calling.add(answer.id)
        if not isinstance(answer, Finished):
            return chunk, None
        self._usages[answer.id] = answer.usage
        if answer.finish_reason == "length":
            return chunk, "length"
        return chunk, "tool_calls" if answer.id in self._calling else "stop"

    def _usage_fields(self) -> Json:
        """Return `usage`, the token counts of all replies, with each prompt counted once."""
        firsts = [self._usages[index] for index in range(0, len(self._choices), self._asked.n)]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.generated_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": cache_details(firsts),
        }
