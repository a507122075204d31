"""A cluster serves only the models in its settings, since a library belongs to one machine."""

from msgspec.structs import replace

from laneway_daemon.models import resolve_models
from laneway_daemon.settings import Settings, SettingsError


def cluster_settings(settings: Settings) -> Settings:
    """Return the settings with the library turned off, or raise SettingsError if they need it."""
    if settings.library or settings.allow_manage:
        raise SettingsError("a cluster has no library; leave out --library and --allow-manage")
    resolve_models(settings := replace(settings, library=False), {})
    return settings
