"""A reply whose reasoning has used its budget is made to close it, and so to answer."""

import codecs
from collections import deque
from collections.abc import Sequence

from laneway_abi.processes.plans import ReasoningLimit
from laneway_engine.hooks.base import Hook, Proposal
from laneway_engine.sampling.logits import Mask, only_token


class ReasoningLimitHook(Hook):
    """This hook forces the tokens that close the reasoning, and otherwise does as `inner` does.

    It follows the reply's text, since a model may spell its tags in any tokens. A character that
    has begun is finished first.
    """

    def __init__(
        self, limit: ReasoningLimit, token_bytes: Sequence[bytes], prompt_tokens: int, inner: Hook
    ) -> None:
        """Prepare to follow a reply. `token_bytes` has an entry for each of the model's tokens."""
        self._limit, self._token_bytes, self._inner = limit, token_bytes, inner
        self._seen = prompt_tokens
        self._decoder, self._text = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self._left: int | None = None  # of the budget, once the reasoning has opened
        self._is_over = False
        self._forced: deque[int] = deque()
        self._follow("")

    def ready(self, wait_s: float = 0.0) -> bool:
        """Return whether the inner hook is ready."""
        return self._inner.ready(wait_s)

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal:
        """Return the rest of the closing tokens if they are due, or else the inner proposal."""
        self._take_new_tokens(tokens)
        if self._forced:
            return Proposal(list(self._forced))
        return self._inner.propose(tokens, draft_limit)

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        """Allow only the next closing token if one is due, or else what the inner hook allows."""
        self._take_new_tokens(tokens)
        if self._forced:
            return only_token(self._forced[0], len(self._token_bytes))
        mask, self.failure = self._inner.mask(tokens), self._inner.failure
        return mask

    def _take_new_tokens(self, tokens: Sequence[int]) -> None:
        """Follow the tokens that have not been seen yet."""
        for token in tokens[self._seen :]:
            if self._forced:
                self._forced.popleft()
            elif not self._is_over:
                self._follow(self._decoder.decode(self._token_bytes[token]))
        self._seen = len(tokens)

    def _follow(self, new: str) -> None:
        """Take one token's text, and see whether the reasoning has opened, closed or run out."""
        limit, text = self._limit, self._text + new
        if self._left is not None:
            self._left -= 1
        elif (text := text.lstrip()).startswith(limit.opening):
            self._left, text = limit.tokens, text.removeprefix(limit.opening)
        else:
            self._text, self._is_over = text, not limit.opening.startswith(text)
            return
        self._text, self._is_over = text[-len(limit.closing) :], limit.closing in text
        if not self._is_over and self._left <= 0 and not self._decoder.getstate()[0]:
            self._forced, self._is_over = deque(limit.forced), True
