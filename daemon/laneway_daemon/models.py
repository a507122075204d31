"""The settings and the library give the models that a daemon serves, and requests name them."""

import dataclasses
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from laneway_abi.defaults import DEFAULT_MODEL
from laneway_abi.errors import ModelNotFound
from laneway_abi.model_spec import ModelSpec, SamplingDefaults
from laneway_abi.preset import Preset
from laneway_abi.protocol.records import ModelKind, ModelOrigin
from laneway_abi.sources import HUB_PREFIX, OLLAMA_PREFIX, absolute_source, local_path
from laneway_daemon.settings import ModelSettings, Settings, SettingsError

KIND_NAMES = {"chat": "a chat model", "embedding": "an embedding model", "rerank": "a reranker"}
SAMPLING_SETTINGS = tuple(
    name for name in SamplingDefaults.__struct_fields__ if name != "do_sample"
)
OPTION_SETTINGS = ("stop", "presence_penalty", "frequency_penalty", "seed", "max_tokens")
_SHARED_SETTINGS = ("engine", "weights", "kv", "context", "kv_tokens", "gpu_layers")
_MOST_NAMED = 20


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """This is one name that a daemon serves, with all that the operator has set for it."""

    spec: ModelSpec
    own: ModelSettings
    origin: ModelOrigin = "settings"
    unload_after_s: float | None = None  # None leaves it to the number of models

    @classmethod
    def configure(
        cls, name: str, own: ModelSettings, settings: Settings, origin: ModelOrigin = "settings"
    ) -> "ServedModel":
        """Return a model that has its `own` settings, and otherwise the daemon's."""
        shared = {setting: getattr(settings, setting) for setting in _SHARED_SETTINGS}
        draft = settings.draft_model if own.draft_model is None else own.draft_model
        spec = ModelSpec(
            name=name,
            source=own.source or name,
            sampling=SamplingDefaults(**own.given(*SAMPLING_SETTINGS)),
            kernels=settings.kernels,
            draft_source=draft if draft and settings.speculate == "auto" else None,
            flash_attention=settings.flash_attention,
            micro_batch=settings.micro_batch,
            **shared | own.given(*_SHARED_SETTINGS),
        )
        idle_s = settings.unload_after if own.unload_after is None else own.unload_after
        return cls(spec, own, origin, idle_s)

    @property
    def name(self) -> str:
        """Return the name by which the model is listed."""
        return self.spec.name

    @property
    def names(self) -> tuple[str, ...]:
        """Return the model's name and its aliases."""
        return self.name, *(self.own.aliases or ())

    @property
    def behaviour(self) -> tuple[ModelSpec, dict[str, object]]:
        """Return all its settings that a loaded model cannot change."""
        return self.spec, self.own.given("template", "system", *OPTION_SETTINGS)

    def preset_over(self, preset: Preset) -> Preset:
        """Return the preset of the model's source, with the operator's settings laid over it."""
        return replace(
            preset,
            chat_template=self.own.template or preset.chat_template,
            sampling=self.spec.sampling.over(preset.sampling),
            **self.own.given("system", *OPTION_SETTINGS),
        )


@dataclasses.dataclass(frozen=True)
class ModelSet:
    """These are the models that a daemon serves at one time. A name is never used as a path.

    `default` takes the requests that name no model or an unknown one, and `loose_default` does so
    over HTTP. With `first_is_default`, a request that names none goes to the first of its kind.
    """

    models: tuple[ServedModel, ...]
    default: str | None = None
    loose_default: str | None = None
    first_is_default: bool = False

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self.models)

    def __len__(self) -> int:
        return len(self.models)

    @cached_property
    def _by_spelling(self) -> list[dict[str, set[ServedModel]]]:
        """Return the models that have each name, in each of the `_SPELLINGS`."""
        indexes: list[dict[str, set[ServedModel]]] = [{} for _ in _SPELLINGS]
        for index, (_, spell) in zip(indexes, _SPELLINGS, strict=True):
            for model in self:
                for name in model.names:
                    index.setdefault(spell(name), set()).add(model)
        return indexes

    def get(self, name: object) -> ServedModel | None:
        """Return the one model that has this name or alias, in the closest spelling, or None."""
        if isinstance(name, str):
            for index, (spell, _) in zip(self._by_spelling, _SPELLINGS, strict=True):
                if found := index.get(spell(name)):
                    return next(iter(found)) if len(found) == 1 else None
        return None

    def named(self, name: object) -> ServedModel:
        """Return the model that has this name or alias, or raise ModelNotFound."""
        if model := self.get(name):
            return model
        raise _not_found(self.models)

    def find(self, name: object, *, loosely: bool = False) -> ServedModel:
        """Return the model that takes a request with this name, or raise ModelNotFound.

        An only model takes one that names none. With `loosely`, as over HTTP, it takes any name,
        since many clients insist on a name of their own.
        """
        if model := self.get(name) or self._default_for(loosely):
            return model
        if len(self) == 1 and (loosely or name is None):
            return self.models[0]
        raise _not_found(self.models)

    async def choose(
        self,
        name: object,
        kind: ModelKind,
        read_kinds: Callable[[bool], Awaitable[Mapping[str, ModelKind | None]]],
        *,
        loosely: bool = False,
    ) -> ServedModel:
        """Do as `find` does, among the models of a request's `kind` unless it names another.

        `read_kinds` is called only if the name does not settle the choice, and is asked to wait for
        downloads only if nothing else does. A model of unknown kind may be a chat model, or of a
        kind that no other model is known to be.
        """
        if self.get(name) or len(self) <= 1 or not (name is None or loosely or self.default):
            return self.find(name, loosely=loosely)
        with suppress(ModelNotFound):
            kinds = await read_kinds(False)
            model = self._choose_of_kind(name, kind, kinds, loosely)
            if kinds.get(model.name):
                return model
        return self._choose_of_kind(name, kind, await read_kinds(True), loosely)

    def _choose_of_kind(
        self, name: object, kind: ModelKind, kinds: Mapping[str, ModelKind | None], loosely: bool
    ) -> ServedModel:
        """Return the model of a kind for a request that names none that is served."""
        possible = {kind} if kind != "chat" and kind in kinds.values() else {kind, None}
        of_kind = [model for model in self if kinds.get(model.name) in possible]
        if not of_kind:
            raise _not_found(self.models, f"none of them is {KIND_NAMES[kind]}")
        if (default := self._default_for(loosely)) and default in of_kind:
            return default
        if len(of_kind) == 1:
            return of_kind[0]
        if self.first_is_default and not name:
            return next((model for model in of_kind if kinds.get(model.name)), of_kind[0])
        raise _not_found(of_kind)

    def _default_for(self, loosely: bool) -> ServedModel | None:
        """Return the model for a request with an unknown name, if there is one."""
        return self.get(self.default or (self.loose_default if loosely else None))


def resolve_models(settings: Settings, library: Mapping[str, ModelSettings]) -> ModelSet:
    """Return the models of `--model`, then of the tables, and then of the library if it is served.

    A name in the first two may stand for a model in the library. Raise SettingsError if two of them
    have one name, or if the default model is none that could ever be served.
    """
    pulled = ModelSet(
        tuple(
            ServedModel.configure(name, own, settings, "library") for name, own in library.items()
        )
    )
    names = [*settings.model, *settings.models]
    named = {it.name: it for it in (_configure_named(name, pulled, settings) for name in names)}
    models, taken = list(named.values()), dict[str, str]()
    for model in models:
        for name in model.names:
            if taken.setdefault(name, model.name) != model.name:
                raise SettingsError(
                    f"{name!r} is a name of both {taken[name]!r} and {model.name!r}"
                )
        _check_pool(model)
    for model in pulled if settings.serves_library else ():
        if model.name not in taken:
            aliases = tuple(name for name in model.names[1:] if name not in taken)
            models.append(dataclasses.replace(model, own=replace(model.own, aliases=aliases)))
    if not (models or settings.serves_library):
        models.append(ServedModel.configure(DEFAULT_MODEL, ModelSettings(), settings))
    models = [_with_draft_found(model, pulled) for model in models]
    is_bare = not (settings.model or settings.models or settings.library)
    served = ModelSet(
        tuple(models), settings.default_model, DEFAULT_MODEL * is_bare, settings.serves_library
    )
    if served.default and not (served.get(served.default) or settings.serves_library):
        raise SettingsError(
            f"--default-model {served.default!r} is not served; these are: {_list_names(served)}"
        )
    return served


def plain_name(name: str) -> str:
    """Return a name in lower case, without Ollama's default tag and the prefix of a source."""
    return name.lower().removesuffix(":latest").removeprefix(OLLAMA_PREFIX).removeprefix(HUB_PREFIX)


def _untagged(name: str) -> str:
    """Return a model's name without Ollama's default tag."""
    return name.removesuffix(":latest")


def _short_name(name: str) -> str:
    """Return a plain name without its owner or its folder."""
    return plain_name(name).rstrip("/").rpartition("/")[2]


# Each pair is how to spell the name that is asked for, and how to spell a model's own.
_SPELLINGS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (str, str),
    (_untagged, _untagged),
    (plain_name, plain_name),
    (plain_name, _short_name),
)


def _configure_named(name: str, pulled: ModelSet, settings: Settings) -> ServedModel:
    """Return the model that `--model` or a table names, which may be one of the library's.

    A daemon that does not serve the library runs a path or a hub id by its own settings alone.
    """
    table = settings.models.get(name, ModelSettings())
    source = table.source or name
    if found := pulled.get(source):
        is_source = absolute_source(source) == found.spec.source
        if settings.serves_library if is_source else not os.path.lexists(local_path(source)):
            if name not in settings.models:
                return ServedModel.configure(found.name, found.own, settings)
            table = replace(
                found.own, **{"aliases": None, **table.given(), "source": found.spec.source}
            )
    return ServedModel.configure(name, table, settings)


def _with_draft_found(model: ServedModel, pulled: ModelSet) -> ServedModel:
    """Return a model whose draft has a source that means the same to any process.

    The draft may be named as in the library. A model does not draft for itself.
    """
    if not (draft := model.spec.draft_source):
        return model
    found = None if os.path.lexists(local_path(draft)) else pulled.get(draft)
    source = absolute_source(found.spec.source if found else draft)
    is_own = source == absolute_source(model.spec.source)
    return dataclasses.replace(
        model, spec=replace(model.spec, draft_source=None if is_own else source)
    )


def _check_pool(model: ServedModel) -> None:
    """Raise SettingsError if a model's own settings give it a KV pool that is too small."""
    spec = model.spec
    if spec.context and spec.kv_tokens and spec.kv_tokens < spec.context:
        raise SettingsError(
            f"the model {spec.name!r}: kv_tokens {spec.kv_tokens} cannot hold one context of "
            f"{spec.context}"
        )


def _not_found(models: Iterable[ServedModel], advice: str = "") -> ModelNotFound:
    """Return the error for a request that names none of these models."""
    models = list(models)
    if not models:
        return ModelNotFound.of_field("model", "the library is empty; add one with `laneway pull`")
    usual = "name one of them" if len(models) > 1 else "name that, or none"
    ending = f", and {advice}" if advice else f"; {usual}"
    return ModelNotFound.of_field("model", f"this daemon serves {_list_names(models)}{ending}")


def _list_names(models: Iterable[ServedModel]) -> str:
    """Return the names of the first of some models, for a message."""
    names = [repr(model.name) for model in models]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
