"""A running daemon reads its models and its API keys again, all or nothing."""

import logging
import os
from collections.abc import Callable

from msgspec.structs import replace

from laneway_abi.sources import hub_name, local_path, ollama_name
from laneway_daemon.doors.keys import Key, keys_for, parse_keys
from laneway_daemon.library.claims import Claims
from laneway_daemon.serving.service import Service
from laneway_daemon.settings import Settings, SettingsError

log = logging.getLogger("laneway")

_RELOADED = (
    *("model", "models", "library", "default_model", "unload_after", "api_key_file"),
    *("engine", "weights", "kv", "kernels", "context", "kv_tokens", "draft_model"),
    *("gpu_layers", "flash_attention", "micro_batch"),
)


class Reloader:
    """This applies the settings that `read_settings` gives now to a service and its list of keys.

    The HTTP door holds that same list, which is changed in place.
    """

    def __init__(
        self,
        read_settings: Callable[[], Settings],
        service: Service,
        keys: list[Key],
        claims: Claims,
    ) -> None:
        self._read_settings, self._service, self._keys = read_settings, service, keys
        self._claims = claims
        self._sent: tuple[list[Key], list[Key]] | None = None  # with the file's at that time

    def on_signal(self) -> None:
        """Reload, and only log a failure."""
        try:
            self.reload()
        except SettingsError as error:
            log.error("nothing was reloaded: %s", error)

    def reload(self, key_file_text: str | None = None) -> None:
        """Serve what the settings now say, or raise SettingsError and change nothing.

        Keys that are sent as text replace the file's until that changes. Under systemd, it is a
        copy from the start, which would bring back a key that has been taken out.
        """
        served, wanted = self._service.served, self._read_settings()
        settings = replace(served.settings, **{name: getattr(wanted, name) for name in _RELOADED})
        keys, sent = keys_for(settings), self._sent
        if key_file_text is not None:
            sent = parse_keys(key_file_text, "the key file"), keys
        sent = sent if sent and sent[1] == keys else None
        keys = sent[0] if sent else keys
        if self._keys and not keys:
            raise SettingsError(
                "api_key_file is gone, and only a restart lets HTTP go without keys"
            )
        models, before = served.resolve(settings), {it.spec.source for it in served.current()}
        for model in models:
            if model.origin == "settings" and (source := model.spec.source) not in before:
                is_named = hub_name(source) or ollama_name(source) is not None
                if not (is_named or os.path.lexists(local_path(source))):
                    raise SettingsError(f"the model {model.name!r}: there is no {source}")
        if models.default and not models.get(models.default):
            raise SettingsError(f"default_model {models.default!r} is not one of the models")
        self._keys[:], self._sent = keys, sent
        served.adopt(settings, models)
        self._service.downloads.start(models)
        self._claims.renew_soon()
        log.info("reloaded, with %d models and %d keys", len(models), len(keys))
        if stale := [
            n for n in Settings.__struct_fields__ if getattr(wanted, n) != getattr(settings, n)
        ]:
            log.warning("a change to %s takes a restart", ", ".join(stale))
