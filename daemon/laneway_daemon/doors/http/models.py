"""Which model an HTTP request means."""

from laneway_abi.errors import ModelNotFound
from laneway_daemon.settings import Settings


def served_model(settings: Settings, asked: object) -> str:
    """Any name reaches an only model, since many clients insist on a name of their own."""
    if len(settings.model) == 1:
        return settings.model[0]
    if isinstance(asked, str):
        for name in (asked, asked.removesuffix(":latest")):  # Ollama's clients add that tag
            if name in settings.model:
                return name
    raise ModelNotFound.of_field(
        "model", f"this daemon serves {', '.join(map(repr, settings.model))}; name one of them"
    )
