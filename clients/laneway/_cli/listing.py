"""The library's commands show models and a pull's progress to a person."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from rich import progress as bars
from rich.console import Console

from laneway._cli.replies import print_safely
from laneway_abi.protocol.answers import Progress
from laneway_abi.protocol.records import ModelDetails, ModelSummary
from laneway_abi.quantities import format_bytes, format_count

_HEADINGS = ("NAME", "KIND", "SIZE", "ON DISK", "WEIGHTS", "ENGINE", "LOADED", "LAST USED")
_UNITS_S = (("days", 86400), ("hours", 3600), ("minutes", 60))


def print_models(models: list[ModelSummary]) -> None:
    """Print a table of the served models, their problems, and a table of Ollama's offers."""
    served = [model for model in models if model.origin != "ollama"]
    if served:
        _print_rows([_HEADINGS, *map(_row, served)])
    else:
        print("The library is empty. Add a model with `laneway pull`.")
    for model in served:
        if model.problem:
            print_safely(f"{model.name}: {model.problem}\n", sys.stderr)
    if offers := [model for model in models if model.origin == "ollama"]:
        print("\nOllama has these, which `laneway pull` adds without a download:")
        _print_rows([(it.name, it.problem) if it.problem else _row(it)[:6] for it in offers])


def print_details(model: ModelDetails) -> None:
    """Print what is known of one model, a fact on each line."""
    state = "no"
    if model.loaded:
        until = f"for {_span(model.expires_at)} more" if model.expires_at else "with no expiry"
        state = f"yes, in about {format_bytes(model.memory_bytes)}, {until}"
    facts = [
        ("name", model.name + " (the default)" * model.default),
        ("aliases", ", ".join(model.aliases)),
        ("source", f"{model.source}, from the {model.origin}"),
        ("problem", model.problem),
        ("kind", model.kind),
        ("architecture", model.family),
        ("parameters", model.parameters and format_count(model.parameters)),
        ("weights", model.format and f"{model.quantisation} from {model.format}"),
        ("size", model.size_bytes and format_bytes(model.size_bytes)),
        ("on disk", model.disk_bytes and format_bytes(model.disk_bytes)),
        ("engine", model.engine),
        ("context", model.context and f"{model.context:,}"),
        ("capabilities", ", ".join(model.capabilities)),
        ("loaded", state),
        ("last used", _last_use(model)),
        ("system", model.system and json.dumps(model.system, ensure_ascii=False)),
        *((name, json.dumps(value, ensure_ascii=False)) for name, value in model.options.items()),
        *(("file", path) for path in model.files),
    ]
    _print_rows([(name, str(value)) for name, value in facts if value])


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a function that shows a pull's stages: as bars on a terminal, or else by name."""
    console, tasks = Console(stderr=True), dict[str, bars.TaskID]()
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        disable=not console.is_terminal,
    ) as shown:

        def show(progress: Progress) -> None:
            status, done, total = progress.status, progress.done, progress.total
            if not total:
                print_safely(f"{status}\n", sys.stderr)
            elif status in tasks:
                shown.update(tasks[status], completed=done)
            else:
                tasks[status] = shown.add_task(status, total=total, completed=done)
                if shown.disable:
                    resumed = f", from {done / total:.0%}" * bool(done)
                    print_safely(f"{status} ({format_bytes(total)}{resumed})\n", sys.stderr)

        yield show


def _row(model: ModelSummary) -> tuple[str, ...]:
    """Return a model's cells under `_HEADINGS`."""
    sizes = (format_bytes(size) if size else "-" for size in (model.size_bytes, model.disk_bytes))
    return (
        model.name,
        model.kind or "-",
        *sizes,
        model.quantisation or "-",
        model.engine or "-",
        "yes" if model.loaded else "no",
        _last_use(model),
    )


def _print_rows(rows: list[tuple[str, ...]]) -> None:
    """Print rows in columns, and never cut a name. A row's last cell sets no column's width."""
    for row in rows:
        cells = (
            cell.ljust(max(len(other[index]) for other in rows if index < len(other) - 1))
            for index, cell in enumerate(row[:-1])
        )
        print_safely("  ".join([*cells, row[-1]]) + "\n", sys.stdout)


def _last_use(model: ModelSummary) -> str:
    """Return how long ago a model was last used."""
    return f"{_span(model.used_at)} ago" if model.used_at else "never"


def _span(time: str) -> str:
    """Return roughly how far a time in ISO 8601 is from now."""
    seconds = abs((datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds())
    unit, size = next((each for each in _UNITS_S if seconds >= 2 * each[1]), ("seconds", 1))
    return f"{seconds / size:.0f} {unit}" if seconds >= 2 else "a moment"
