"""Ollama names a model as `[[HOST/]NAMESPACE/]MODEL[:TAG]`, in either letter case."""

import re
from typing import NamedTuple, Self

from laneway_engine.contract import LoadError

PUBLIC_HOSTS = ("registry.ollama.ai", "ollama.com")  # two names of one registry
_DEFAULT_NAMESPACE = "library"
_DEFAULT_TAG = "latest"
# No part may begin with a dot or hold a slash, so a name cannot lead out of a store.
_NAME = re.compile(
    r"(?:(?:(?:https?://)?(?P<host>\w[\w.:-]{0,349})/)?(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)


class ModelName(NamedTuple):
    """This is a model's full name, whose parts are also the path of its manifest in a store."""

    host: str
    namespace: str
    model: str
    tag: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a name, filling in Ollama's defaults. Raise LoadError if it is not valid."""
        if not (found := _NAME.fullmatch(text)):
            raise LoadError(
                f"{text[:200]!r} is not the name of an Ollama model; write ollama:NAME[:TAG], "
                "with a name that `ollama list` shows"
            )
        return cls(
            found["host"] or PUBLIC_HOSTS[0],
            found["namespace"] or _DEFAULT_NAMESPACE,
            found["model"],
            found["tag"] or _DEFAULT_TAG,
        )

    def __str__(self) -> str:
        """Return the name as `ollama list` shows it, without the default host and namespace."""
        short = f"{self.model}:{self.tag}"
        if self.host.lower() not in PUBLIC_HOSTS:
            return f"{self.host}/{self.namespace}/{short}"
        if self.namespace.lower() != _DEFAULT_NAMESPACE:
            return f"{self.namespace}/{short}"
        return short
