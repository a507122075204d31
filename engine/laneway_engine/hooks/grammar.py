"""A lane with a grammar draws only the tokens that llguidance's matcher allows."""

import threading
from collections import deque
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from laneway_abi.processes.plans import Spellings
from laneway_engine.hooks.base import Hook, Proposal
from laneway_engine.hooks.digits import MOST_DIGITS, DigitLimit
from laneway_engine.hooks.forced_text import ForcedTextTokenizer
from laneway_engine.sampling.logits import Mask, only_token

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the reply


def grammar_tokenizer(spellings: Spellings, vocabulary: int) -> LLTokenizer:
    """Build llguidance's view of the vocabulary, which all the grammars of a worker share."""
    return LLTokenizer(
        TokenizerWrapper(ForcedTextTokenizer(spellings, vocabulary)), eos_token=spellings.eos_tokens
    )


class GrammarHook(Hook):
    """This hook keeps a lane's reply within a grammar, by llguidance's masks and forced tokens.

    The grammar compiles on a thread, and the lane waits for `ready`. The state is rebuilt from the
    reply a token at a time, so the forced tokens are the same wherever steps end, and on any
    worker.
    """

    def __init__(
        self,
        tokenizer: LLTokenizer,
        grammar: str,
        tokens: Sequence[int],
        prompt_tokens: int,
        drafter: Hook,
        digit_limit: DigitLimit | None = None,
    ) -> None:
        self._digit_limit, self._prompt_tokens = digit_limit, prompt_tokens
        self._drafter, self._vocabulary = drafter, tokenizer.vocab_size
        self._seen = prompt_tokens
        self._forced: deque[int] = deque()
        self._compiled = threading.Event()
        threading.Thread(
            target=self._compile, args=(tokenizer, grammar, list(tokens)), daemon=True
        ).start()

    def ready(self, wait_s: float = 0.0) -> bool:
        """Return whether the grammar has been compiled, after waiting up to `wait_s` for that."""
        return self._compiled.is_set() or self._compiled.wait(wait_s)

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal:
        """Return the tokens that the grammar forces next, or else any guesses of `drafter`."""
        self._consume_new_tokens(tokens)
        return (
            Proposal(list(self._forced))
            if self._forced
            else self._drafter.propose(tokens, draft_limit)
        )

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        """Return the mask of the tokens that the grammar allows next. Set `failure` on an error."""
        self._consume_new_tokens(tokens)
        if self._forced:
            return only_token(self._forced[0], self._vocabulary)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # the matcher reports errors this way, and never raises
            self.failure = self._matcher.get_error()[:500]
        elif self._digit_limit:
            start = max(self._prompt_tokens, len(tokens) - MOST_DIGITS)
            return self._digit_limit.apply(mask, tokens[start:])
        return mask

    def _compile(self, tokenizer: LLTokenizer, grammar: str, tokens: list[int]) -> None:
        """Compile the grammar, advance it over the reply so far, and mark the hook as ready.

        This runs on a thread of its own. llguidance lets go of the GIL while it compiles.
        """
        try:
            self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
            self._forced.extend(self._matcher.compute_ff_tokens())
            self._consume_new_tokens(tokens)
        finally:
            self._compiled.set()

    def _consume_new_tokens(self, tokens: Sequence[int]) -> None:
        """Feed the matcher the tokens that it has not yet seen, and update the forced tokens."""
        for token in tokens[self._seen :]:
            self._matcher.consume_token(token)
            if not self._forced or self._forced.popleft() != token or not self._forced:
                self._forced = deque(self._matcher.compute_ff_tokens())
        self._seen = len(tokens)
