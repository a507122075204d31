"""Renders a model's chat template, which is untrusted code, in Jinja's sandbox."""

import functools
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from laneway_abi.errors import InvalidRequest, Unsupported


def _refuse(reason: str) -> NoReturn:
    raise InvalidRequest(f"messages: the model's chat template refused them: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    @functools.cached_property
    def _template(self) -> Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: time.strftime(form)}
        return environment.from_string(self._source or "", helpers)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not self._source:
            raise Unsupported("this model has no chat template; send it a raw prompt")
        try:
            return self._template.render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except InvalidRequest:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            raise InvalidRequest(
                f"the model's chat template failed on these messages ({cause})"
            ) from None
