"""Writes a completion: its choices, why each ended, and the usage."""

import secrets
import time
from collections.abc import Iterator

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Chunk, Finished
from laneway_abi.protocol.records import Usage
from laneway_abi.protocol.requests import Chat
from laneway_daemon.doors.http.openai.choices import ChatChoice, Choice, TextChoice
from laneway_daemon.doors.http.openai.errors import openai_error
from laneway_daemon.doors.http.openai.requests import Order
from laneway_daemon.doors.http.replies import Replies
from laneway_daemon.doors.http.translation.blocks import chunk_of
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.writers import DATA_EVENTS, Writer


class Completion(Writer):
    framing = DATA_EVENTS

    def __init__(self, order: Order, replies: Replies) -> None:
        self._order = order
        self._usages: dict[int, Usage] = {}
        self._calling: set[int] = set()  # the choices that hold a tool call
        self._choices: list[Choice] = []
        for request in order.requests:
            logprobs = request.options.logprobs is not None
            tokens = replies.tickets[request.id].prompt
            self._choices.append(
                ChatChoice(replies.spell, logprobs)
                if isinstance(request, Chat)
                else TextChoice(replies.spell, logprobs, request.prompt, tokens, echo=order.echo)
            )
        chat = isinstance(order.requests[0], Chat)
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * order.stream if chat else "text_completion",
            "created": int(time.time()),
            "model": order.requests[0].options.model,
            "system_fingerprint": replies.tickets[0].fingerprint,
        }

    def events(self, answer: Answer) -> Iterator[Json]:
        no_usage = {"usage": None} if self._order.include_usage else {}
        for choice in self._choices[answer.id].events(*self._unpack(answer)):
            yield {**self._head, "choices": [choice], **no_usage}
        if self._order.include_usage and len(self._usages) == len(self._choices):
            yield {**self._head, "choices": [], "usage": self._usage()}

    def failure(self, error: Error) -> Json:
        return openai_error(error)

    def whole(self, answers: list[Answer]) -> Json:
        wholes, choices = [Chunk(index, "", []) for index in range(len(self._choices))], {}
        for answer in answers:
            chunk, finish_reason = self._unpack(answer)
            wholes[answer.id].extend(chunk)
            if finish_reason:
                choices[answer.id] = self._choices[answer.id].whole(
                    wholes[answer.id], finish_reason
                )
        return {
            **self._head,
            "choices": [choices[index] for index in sorted(choices)],
            "usage": self._usage(),
        }

    def _unpack(self, answer: Answer) -> tuple[Chunk, str | None]:
        if (chunk := chunk_of(answer)).tool_calls:
            self._calling.add(answer.id)
        if not isinstance(answer, Finished):
            return chunk, None
        self._usages[answer.id] = answer.usage
        if answer.finish_reason == "length":
            return chunk, "length"
        return chunk, "tool_calls" if answer.id in self._calling else "stop"

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [self._usages[index] for index in range(0, len(self._choices), self._order.n)]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.generated_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(usage.cached_tokens for usage in firsts)
            },
        }
