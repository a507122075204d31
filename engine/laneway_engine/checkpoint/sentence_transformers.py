"""A checkpoint's sentence-transformers files say how it turns a text into a vector."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Struct

from laneway_abi.pooling import Dense, Pooling, PoolingMode
from laneway_engine.checkpoint.folder import read_json, read_json_value
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.models import ENCODERS

MODULES = "modules.json"
_SETTINGS, _PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
SETTINGS_FILES = (MODULES, _SETTINGS, _PROMPTS)
_MODE_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}  # in older files
_NO_LIMIT = 2**24  # a tokenizer without one states 10^30

T = TypeVar("T")


class _Module(Struct):
    """This entry of modules.json names one module's class, and the folder of its files."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        """Return the name of the class, without its package."""
        return self.type.rpartition(".")[2]


class _DenseConfig(Struct):
    """This holds the config.json of a Dense module."""

    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


class ModuleFiles(NamedTuple):
    """These are the files of a checkpoint's modules, by their names within its folder."""

    configs: list[str]
    dense_weights: list[str]


def module_files(folder: Path) -> ModuleFiles:
    """Return the files that an embedding model's modules need. Any other model needs none."""
    modules = _read_modules(folder)
    return ModuleFiles(
        [f"{each.path}/config.json" for each in modules if each.kind in ("Pooling", "Dense")],
        [f"{each.path}/model.safetensors" for each in modules if each.kind == "Dense"],
    )


def lacks_modules(folder: Path) -> bool:
    """Return whether a folder holds an encoder that is no classifier, and has no modules.json."""
    config = _read_optional(folder / "config.json")
    is_encoder = config.get("model_type") in ENCODERS
    return is_encoder and not _is_classifier(config) and not (folder / MODULES).exists()


def _is_classifier(config: dict[str, Any]) -> bool:
    """Return whether a checkpoint was saved with a head that classifies a whole input."""
    return "ForSequenceClassification" in str(config.get("architectures"))


def read_pooling(folder: Path, config: dict[str, Any]) -> Pooling | None:
    """Return how a checkpoint pools, or None if it is a model that generates text.

    An encoder without modules takes the mean, as it does in sentence-transformers. Raise LoadError
    if a file is invalid, or asks for something that is not supported.
    """
    modules, is_encoder = _read_modules(folder), config.get("model_type") in ENCODERS
    if not (modules or is_encoder):
        return None
    settings = _read_optional(folder / _SETTINGS)
    stated = _read_optional(folder / "tokenizer_config.json").get("model_max_length")
    limit = stated if isinstance(stated, int) and stated < _NO_LIMIT else None
    fields = {
        "max_length": settings.get("max_seq_length") or limit,
        "lower_case": settings.get("do_lower_case") or False,
    }
    if modules:
        fields |= _read_pooling_module(folder / modules[1].path / "config.json")
        fields["dense"] = list(_read_dense_modules(folder, modules[2:]))
        fields["normalize"] = modules[-1].kind == "Normalize"
        prompts = _convert(_read_optional(folder / _PROMPTS).get("prompts") or {}, dict, folder)
        fields["prompts"] = {name: text or "" for name, text in prompts.items()}
    elif _is_classifier(config):
        labels = _convert(config.get("id2label") or {}, dict, folder / "config.json")
        if (count := len(labels) or config.get("num_labels", 2)) != 1:
            raise Unsupported(f"this classifier has {count} labels, and a reranker has one")
        fields |= {"kind": "rerank", "mode": "cls"}
    return _convert(msgspec.to_builtins(fields), Pooling, f"the pooling files in {folder}")


def _read_modules(folder: Path) -> list[_Module]:
    """Return the modules of an embedding model: the transformer, the pooling, and any more."""
    if not (folder / MODULES).exists():
        return []
    modules = _convert(read_json_value(folder / MODULES), list[_Module], folder / MODULES)
    kinds = [module.kind for module in modules]
    if "Pooling" not in kinds:
        return []
    rest = kinds[2:-1] if kinds[-1] == "Normalize" else kinds[2:]
    if kinds[:2] != ["Transformer", "Pooling"] or set(rest) - {"Dense"} or modules[0].path:
        raise Unsupported(
            f"{MODULES} lists {', '.join(kinds)[:200]}; only a Transformer in the folder itself, a "
            "Pooling, any Dense modules and a Normalize, in that order, are supported"
        )
    for module in modules:
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise LoadError(f"{MODULES} names {module.path[:200]!r}, outside the checkpoint")
    return modules


def _read_pooling_module(path: Path) -> dict[str, Any]:
    """Return the fields of a `Pooling` that the config of a Pooling module gives."""
    config = read_json(path)
    flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_")]
    flagged = [_MODE_FLAGS.get(flag, flag) for flag in flags if config[f"pooling_mode_{flag}"]]
    named = config.get("pooling_mode") or flagged or "mean"
    mode = named[0] if isinstance(named, list) and len(named) == 1 else named
    if mode not in get_args(PoolingMode):
        known = ", ".join(get_args(PoolingMode))
        raise Unsupported(
            f"{path} asks for the pooling {mode!r:.200}; these are supported: {known}"
        )
    return {"mode": mode, "pools_prompt": config.get("include_prompt", True)}


def _read_dense_modules(folder: Path, modules: list[_Module]) -> Iterator[Dense]:
    """Yield the layer of each Dense module."""
    for path in (folder / each.path / "config.json" for each in modules if each.kind == "Dense"):
        config = _convert(read_json(path), _DenseConfig, path)
        activation = config.activation_function.rpartition(".")[2]
        if config.use_residual or activation not in ("Identity", "Tanh"):
            lacking = "use_residual" if config.use_residual else activation[:80]
            raise Unsupported(f"{path} asks for {lacking}, which is not supported")
        yield Dense(config.out_features, config.bias, activation == "Tanh")


def _read_optional(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, which is empty if there is no such file."""
    return read_json(path) if path.exists() else {}


def _convert(value: object, kind: type[T], origin: object) -> T:
    """Return a value as a `kind`, or raise a LoadError that names where it is from."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise LoadError(f"{origin}: {error}") from None
