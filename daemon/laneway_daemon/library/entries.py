"""A pull or a copy is turned into an entry of the library: a name, and that model's settings."""

from collections.abc import Mapping
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.requests import PullModel
from laneway_abi.sources import HUB_PREFIX, absolute_source, hub_name, ollama_name
from laneway_daemon.models import ModelSet, ServedModel, plain_name
from laneway_daemon.settings import ModelSettings, Settings


class Entry(NamedTuple):
    """This is what a pull adds to the library, or only prepares if the settings own the name."""

    name: str
    own: ModelSettings
    is_stored: bool = True


def known_models(
    served: ModelSet, library: Mapping[str, ModelSettings], settings: Settings
) -> ModelSet:
    """Return the served models, and then those of the library that are not served."""
    names = {name for model in served for name in model.names}
    others = (
        ServedModel.configure(name, own, settings, "library")
        for name, own in library.items()
        if name not in names
    )
    return ModelSet((*served, *others))


def entry_to_pull(request: PullModel, known: ModelSet) -> Entry:
    """Return the entry that a pull makes or updates, or raise InvalidRequest if its name is taken.

    A source that is a known model's name stands for that model's source.
    """
    source, name = absolute_source(request.source), request.name
    own = ModelSettings(source)
    model = known.get(request.source)
    if model and (_is_from(model, source) or not _is_unmistakable(request.source)):
        source = absolute_source(model.spec.source)
        own, name = replace(model.own, source=source), name or model.name
        own = own if name == model.name else replace(own, aliases=None)
    elif not name:
        name = _untaken(_usual_name(request.source), source, known)
        own = own if hub_name(source) else replace(own, aliases=(source,))
    holder = _holder_of(name, known)
    if holder and _is_from(holder, source):
        name, own = holder.name, replace(holder.own, source=source)
    else:
        name = free_name(name, known)
    own = replace(own, weights=request.weights or own.weights, engine=request.engine or own.engine)
    if holder and holder.origin == "settings":  # the library keeps none of a table's settings
        is_source = absolute_source(name) == source
        return Entry(name, own, is_stored=is_source and holder.own == ModelSettings())
    return Entry(name, own)


def free_name(name: str, known: ModelSet) -> str:
    """Return a name for the library, spelt as the entry that it replaces, if there is one.

    Raise InvalidRequest if it cannot be a name, or if the settings or an alias have taken it.
    """
    is_tidy = name.isprintable() and name == name.strip() and plain_name(name)
    if not is_tidy or name.startswith(("-", "/", ".", "~")):
        raise InvalidRequest.of_field(
            "name",
            f"{name!r} cannot be a model's name; give printable text that does not look like a "
            "flag or a path, as with --as chat",
        )
    if not (holder := _holder_of(name, known)):
        return name.removesuffix(":latest")
    if holder.origin == "settings" or plain_name(holder.name) != plain_name(name):
        where = "the daemon's settings" if holder.origin == "settings" else "the library"
        raise InvalidRequest.of_field(
            "name", f"{name!r} already names {holder.spec.source} in {where}; choose another"
        )
    return holder.name


def _untaken(name: str, source: str, known: ModelSet) -> str:
    """Return a name for a source, with a number after it if another model has that name."""
    numbered = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(
        it for it in numbered if not (holder := _holder_of(it, known)) or _is_from(holder, source)
    )


def _holder_of(name: str, known: ModelSet) -> ServedModel | None:
    """Return the model whose name or alias this is, in any spelling but the short one."""
    return next((it for it in known if plain_name(name) in map(plain_name, it.names)), None)


def _is_from(model: ServedModel, source: str) -> bool:
    """Return whether a model has this absolute source. Only a path's letter case counts."""
    own = absolute_source(model.spec.source)
    return own == source if own.startswith("/") else own.lower() == source.lower()


def _is_unmistakable(source: str) -> bool:
    """Return whether a source says by its prefix what it is, and so is no model's name."""
    return source.startswith(("/", HUB_PREFIX)) or ollama_name(source) is not None


def _usual_name(source: str) -> str:
    """Return the name that a source gets without `--as`: as it was typed, or a file's own."""
    if on_hub := hub_name(source):
        return f"{HUB_PREFIX * source.startswith(HUB_PREFIX)}{on_hub}"
    if (name := ollama_name(source)) is not None:
        return name
    path = Path(absolute_source(source))
    name = path.stem if path.suffix.lower() == ".gguf" else path.name
    return "".join(filter(str.isprintable, name)).lstrip("-.~ ").rstrip() or "model"
