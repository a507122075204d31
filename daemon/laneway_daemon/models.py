"""The settings give a spec for each model that a daemon serves, and requests find it by name."""

from collections.abc import Awaitable, Callable, Sequence

from laneway_abi.errors import ModelNotFound
from laneway_abi.model_spec import OLLAMA_PREFIX, ModelSpec
from laneway_abi.protocol.records import ModelKind, ModelSummary
from laneway_daemon.settings import Settings

KIND_NAMES = {"chat": "a chat model", "embedding": "an embedding model", "rerank": "a reranker"}


def model_specs(settings: Settings) -> list[ModelSpec]:
    """Return a `ModelSpec` for each `--model`, with shared settings such as `--weights` in it."""
    return [
        ModelSpec(
            name=source,
            source=source,
            engine=settings.engine,
            weights=settings.weights,
            kv=settings.kv,
            context=settings.context,
            kv_tokens=settings.kv_tokens,
            kernels=settings.kernels,
            gpu_layers=settings.gpu_layers,
            flash_attention=settings.flash_attention,
            micro_batch=settings.micro_batch,
        )
        for source in settings.model
    ]


def find_model(models: Sequence[ModelSpec], name: object, *, loosely: bool = False) -> ModelSpec:
    """Return the `ModelSpec` called `name`, or raise ModelNotFound. A name is never used as a path.

    If there is only one model, None selects it. With `loosely`, as over HTTP, any name does, since
    many clients insist on a name of their own. The tag `:latest` and the prefix `ollama:` are then
    optional too.
    """
    if len(models) == 1 and (loosely or name is None):
        return models[0]
    for spelling in (str, _untagged, _bare) if loosely else (str,):
        for model in models:
            if isinstance(name, str) and spelling(model.name) == spelling(name):
                return model
    names = ", ".join(repr(model.name) for model in models)
    advice = "name one of them" if len(models) > 1 else "name that, or none"
    raise ModelNotFound.of_field("model", f"this daemon serves {names}; {advice}")


async def choose_model(
    models: Sequence[ModelSpec],
    name: object,
    kind: ModelKind,
    summaries: Callable[[], Awaitable[list[ModelSummary]]],
    *,
    loosely: bool = False,
) -> ModelSpec:
    """Do as `find_model` does, where the only model of a request's `kind` counts as the only one.

    `summaries` gives each model's kind, and is called only if the name does not settle the choice.
    A model of unknown kind may be a chat model, or of a kind that no other model is known to be.
    """
    try:
        return find_model(models, name, loosely=loosely)
    except ModelNotFound:
        if name is not None and not loosely:
            raise
    kinds = {summary.name: summary.kind for summary in await summaries()}
    possible = {kind} if kind != "chat" and kind in kinds.values() else {kind, None}
    if not (of_kind := [model for model in models if kinds[model.name] in possible]):
        names = ", ".join(repr(model.name) for model in models)
        raise ModelNotFound.of_field(
            "model", f"this daemon serves {names}, and none of them is {KIND_NAMES[kind]}"
        )
    return find_model(of_kind, name, loosely=loosely)


def _untagged(name: str) -> str:
    """Return a model's name without Ollama's default tag."""
    return name.removesuffix(":latest")


def _bare(name: str) -> str:
    """Return a model's name as a client of Ollama's would give it, without the default tag."""
    return _untagged(name).removeprefix(OLLAMA_PREFIX)
