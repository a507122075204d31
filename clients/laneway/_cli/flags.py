"""Several of the `laneway` command's subcommands take these flags."""

from pathlib import Path
from typing import Annotated

from typer import Option

from laneway_abi.protocol.records import EngineSetting

SOURCE_HELP = "A Hugging Face id, a checkpoint folder, a GGUF file, repo:quant or ollama:NAME."
Socket = Annotated[
    Path | None,
    Option(metavar="PATH", help="The daemon's socket; by default this user's, then the system's."),
]
Engine = Annotated[
    EngineSetting | None,
    Option(
        envvar="LANEWAY_ENGINE",
        help="What runs a GGUF. By default, auto: the native engine if it can.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
StateDir = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where the library's list is, if not where the daemon has it."),
]
CacheDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        envvar="LANEWAY_CACHE_DIR",
        help="Where packed weights are kept, if not where the daemon keeps them.",
    ),
]
