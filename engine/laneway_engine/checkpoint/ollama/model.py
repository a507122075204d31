"""An Ollama model is its weights, and a preset made from the other layers of its manifest."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from laneway_abi.preset import Preset
from laneway_abi.protocol.requests import MAX_MESSAGES, Message
from laneway_engine.checkpoint.gguf.container import GgufFile
from laneway_engine.checkpoint.ollama.compatibility import architecture_of, find_incompatibility
from laneway_engine.checkpoint.ollama.go_syntax import UntranslatableError
from laneway_engine.checkpoint.ollama.hub_names import suggest_hub_name
from laneway_engine.checkpoint.ollama.manifest import (
    Config,
    Layer,
    decode_json,
    read_config,
    read_manifest,
)
from laneway_engine.checkpoint.ollama.names import ModelName
from laneway_engine.checkpoint.ollama.parameters import read_parameters
from laneway_engine.checkpoint.ollama.store import find_model
from laneway_engine.checkpoint.ollama.template_choice import TemplateChoice, choose_template
from laneway_engine.contract import LoadError

_TEXT_LAYERS = ("template", "system", "params", "messages")
_UNUSED_LAYERS = ("projector", "draft", "license", "embed")  # no reply to text depends on these


class _Turn(Struct):
    """This is one `MESSAGE` line of a Modelfile."""

    role: Literal["system", "user", "assistant"]
    content: str = ""


_Turns = Annotated[list[_Turn], Meta(max_length=MAX_MESSAGES)]


@dataclass(frozen=True)
class OllamaModel:
    """This is a model that was found in an Ollama store."""

    name: ModelName
    weights: list[Path]  # a GGUF, or the parts of a split one
    config: Config
    texts: Mapping[str, bytes]  # the contents of its `_TEXT_LAYERS`, by kind
    manifest_path: Path

    def preset(self, gguf: GgufFile) -> Preset:
        """Return how the model is to be prompted and sampled, given the GGUF of its `weights`.

        Raise LoadError if a layer is not valid, or if its prompts cannot be written as it asks.
        """
        context = gguf.metadata.get(f"{architecture_of(gguf)}.context_length")
        with _explaining_failures(self.name):
            parameters = self._decode("params", dict[str, Any]) or {}
            preset = read_parameters(parameters, context if isinstance(context, int) else None)
            turns = self._decode("messages", _Turns) or []
            template = self._choose_template(gguf)
            return replace(
                preset,
                system=self._text("system"),
                messages=tuple(Message(turn.role, turn.content) for turn in turns),
                chat_template=template.jinja,
                warnings=template.warnings + preset.warnings,
            )

    def check_for_llama_cpp(self, gguf: GgufFile) -> None:
        """Raise LoadError if llama.cpp would fail on the GGUF of `weights`, or run it wrongly."""
        if reason := find_incompatibility(gguf):
            raise LoadError(
                f"llama.cpp cannot run the Ollama model {self.name}: {reason}. "
                + suggest_hub_name(self.name, gguf)
            )

    def _choose_template(self, gguf: GgufFile) -> TemplateChoice:
        """Return the template for the model's prompts, or raise LoadError if none is right."""
        jinja = str(gguf.metadata.get("tokenizer.chat_template", ""))
        try:
            return choose_template(self.name, self.config.renderer, self._text("template"), jinja)
        except UntranslatableError as error:
            advice = suggest_hub_name(self.name, gguf)
            if jinja and len(self.weights) == 1:
                advice += f". Or serve its GGUF with that file's own template: {self.weights[0]}"
            raise LoadError(
                f"the Ollama model {self.name} cannot be served: {error}. {advice}"
            ) from None

    def _decode(self, layer: str, kind: Any) -> Any:
        """Return a layer of JSON as a `kind`, or None if the model has no such layer."""
        return decode_json(self.texts.get(layer, b"null"), kind | None, f"its {layer} layer")

    def _text(self, layer: str) -> str:
        """Return a layer of text, or "" if the model has no such layer."""
        try:
            return self.texts.get(layer, b"").decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"its {layer} layer is not UTF-8") from None


def locate_ollama(name: str) -> OllamaModel:
    """Find a model in this machine's Ollama stores, by its name without the prefix `ollama:`.

    Raise LoadError if it is not there, cannot be read, or is not a GGUF that stands alone.
    """
    parsed = ModelName.parse(name)
    with _explaining_failures(parsed):
        store, path = find_model(parsed)
        manifest = read_manifest(store, path)
        config, layers = read_config(store, manifest), manifest.layers or []
        _check_servable(parsed, config, layers)
        weights = [store.check_blob(it.digest, it.size) for it in layers if it.kind == "model"]
        digests = {layer.kind: layer.digest for layer in layers}  # the last one wins, as in Ollama
        texts = {kind: store.read_blob(digests[kind]) for kind in _TEXT_LAYERS if kind in digests}
    return OllamaModel(parsed, weights, config, texts, path)


def _check_servable(name: ModelName, config: Config, layers: list[Layer]) -> None:
    """Raise LoadError unless a model's replies depend only on layers that Laneway applies."""
    kinds = {layer.kind for layer in layers}
    advice = suggest_hub_name(name)
    if config.remote_host or config.remote_model:
        reason = "is a cloud model, so its weights are not on this machine"
    elif "tensor" in kinds:
        reason = "is stored as separate tensors for Ollama's MLX runner, and not as a GGUF"
    elif "adapter" in kinds:
        reason = "has an ADAPTER, which Laneway cannot apply and without which it is another model"
        advice = "Merge the adapter into the weights with llama-export-lora, and serve that GGUF"
    elif "model" not in kinds:
        reason = "has no layer of weights"
    elif unknown := kinds - {"model", *_TEXT_LAYERS, *_UNUSED_LAYERS}:
        reason = f"has a layer of the unknown kind {min(unknown)[:80]!r}, which may change replies"
    else:
        return
    raise LoadError(f"the Ollama model {name} {reason}. {advice}")


@contextmanager
def _explaining_failures(name: ModelName) -> Iterator[None]:
    """Turn an OSError or ValueError into a LoadError that names the model and the cure."""
    again = f"pull or create it again, as with `ollama pull {name}`"
    try:
        yield
    except PermissionError as error:
        raise LoadError(
            f"cannot look for the Ollama model {name}, as this user may not read {error.filename}. "
            "For the system service's store, join its group with `sudo usermod -aG ollama $USER` "
            "and log in again; or set OLLAMA_MODELS to a store that this user can read"
        ) from None
    except FileNotFoundError as error:
        raise LoadError(f"the Ollama model {name} lacks {error.filename}; {again}") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"the Ollama model {name} cannot be read: {error}; {again}") from None
