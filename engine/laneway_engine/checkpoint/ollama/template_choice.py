"""An Ollama model's prompts come from a renderer, from its `TEMPLATE`, or from its GGUF's Jinja.

A `TEMPLATE` may differ from the GGUF's on purpose, and nothing in a store says whether it does. So
it is translated, unless it is one that nobody wrote for the model.
"""

import re
from typing import NamedTuple

from laneway_engine.checkpoint.ollama.go_syntax import UntranslatableError
from laneway_engine.checkpoint.ollama.go_template import translate_template
from laneway_engine.checkpoint.ollama.names import ModelName

_HUB_HOSTS = ("hf.co", "huggingface.co")  # these derive a TEMPLATE from the GGUF's Jinja
_PLACEHOLDER = re.compile(r"\s*\{\{\s*\.Prompt\s*\}\}\s*")  # what Ollama shows for no TEMPLATE
_REASONING_TAG = re.compile(r"</?think>")


class TemplateChoice(NamedTuple):
    """This holds the Jinja that replaces a GGUF's own, if any, and what to tell the operator."""

    jinja: str | None = None
    warnings: tuple[str, ...] = ()


def choose_template(name: ModelName, renderer: str, go: str, jinja: str) -> TemplateChoice:
    """Choose among a model's renderer, `TEMPLATE` and GGUF's Jinja, each "" if it has none.

    Raise UntranslatableError, with a whole reason, if prompts cannot be written as the model asks.
    """
    if renderer:
        source = f"Ollama's renderer {renderer[:80]!r}"
        if not jinja:
            raise UntranslatableError(
                f"its prompts come from {source}, and its GGUF has no chat template"
            )
        return _keep_jinja(f"{source}, which is part of Ollama's own code")
    if not go:
        return TemplateChoice()
    may_yield = bool(jinja) and bool(name.host.lower() in _HUB_HOSTS or _PLACEHOLDER.fullmatch(go))
    if may_yield and (lacking := _feature_lacking(go, jinja)):
        return _keep_jinja(f"the TEMPLATE, which lacks {lacking}")
    try:
        translated = translate_template(go)
    except UntranslatableError as error:
        if may_yield:
            return _keep_jinja(f"the TEMPLATE, which cannot be translated, as {error}")
        raise UntranslatableError(f"its TEMPLATE cannot be translated, as {error}") from None
    # The daemon separates a reply's reasoning only if the template mentions its tags.
    mention = "{# <think></think> #}" if _REASONING_TAG.search(jinja) else ""
    return TemplateChoice(translated + mention)


def _feature_lacking(go: str, jinja: str) -> str | None:
    """Return what a GGUF's Jinja shows and a `TEMPLATE` does not, for which Ollama prefers it."""
    if ("tools" in jinja or "tool_call" in jinja) and ".Tools" not in go:
        return "tools"
    if _REASONING_TAG.search(jinja) and ".Thinking" not in go:
        return "reasoning"
    return None


def _keep_jinja(passed_over: str) -> TemplateChoice:
    """Return the choice of the GGUF's own template, with a warning that says what it replaces."""
    return TemplateChoice(None, (f"the GGUF's chat template is used in place of {passed_over}",))
