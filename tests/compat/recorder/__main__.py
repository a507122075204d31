"""Writes a release's records. Run it with that release's interpreter, from an editable install."""

import base64
import json
import subprocess
from pathlib import Path

import msgpack

import laneway
from tests.compat import commands, frames, routes
from tests.compat.comparison import condensed, shape
from tests.compat.python_names import describe_package
from tests.compat.recorder.guest import steering_guest
from tests.compat.recorder.state import record_state
from tests.compat.recorder.tap import Tap
from tests.compat.releases import Release, launch
from tests.support.daemons import Daemons

_WIDTH = 100
_HELLO = [{"role": "user", "content": "hello"}]
# The protocol has these too, though no method of the client sends them.
_OTHER_FRAMES = [
    {"type": "hello", "protocol": 1, "tenant": "a", "client": "b"},
    {"type": "count_tokens", "id": 9001, "messages": _HELLO, "options": {"think": True}},
    {"type": "vocabulary", "id": 9002, "model": "~/model"},
    {"type": "generate", "id": 9003, "prompt": "a", "options": {"no_such_option": 1}},
    {"type": "status"},
]


def main():
    release = Release(laneway.__version__)
    commit = _installed_commit()
    (release.folder / "steer.wasm").write_bytes(steering_guest())
    with Daemons(None, None) as daemons:
        daemon = launch(release.prepare(daemons)).wait_ready()
        two_models = launch(release.prepare(daemons), model=["~/model", "~/other"]).wait_ready()
        cases = release.http_requests
        records = {
            "release": {"commit": commit},
            "state": record_state(release, daemon),
            "python": describe_package(laneway),
            "commands": _record_commands(release, daemon),
            "http": _record_http(daemon, cases.CASES)
            | _record_http(two_models, cases.CASES_OF_TWO_MODELS),
            "metrics": routes.describe_metrics(daemon, cases.KEY),
            "socket": _record_socket(release, daemon),
        }
    for name, record in records.items():
        (release.folder / f"{name}.json").write_text(_laid_out(record) + "\n")


def _installed_commit():
    def git(*arguments):
        folder = Path(laneway.__file__).parent
        return subprocess.check_output(["git", "-C", folder, *arguments], text=True).strip()

    git("ls-files", "--error-unmatch", "__init__.py")
    assert not git("diff", "--name-only", "HEAD", "--", ":/", ":/!tests"), "it has been edited"
    return git("rev-parse", "HEAD")


def _record_commands(release, daemon):
    described = {
        command: commands.describe_command(command, daemon.folder)
        for command in release.command_lines.COMMANDS
    }
    flags = described["laneway serve"]["flags"].keys() - {"-h", "--help", "--config"}
    keys = {flag[2:].replace("-", "_") for flag in flags if not flag.startswith("--no-")}
    assert keys == release.settings.keys(), f"laneway.toml lacks {keys - release.settings.keys()}"
    return {"help": described, "status": condensed(shape([commands.status_json(daemon)]))}


def _record_http(daemon, cases):
    records = {}
    for name, case in cases.items():
        described, refusals = routes.describe_case(daemon, *case)
        assert "|" not in described["status"], f"{name} was refused in part: {refusals}"
        records[name] = described | {"body": condensed(described["body"])}
    return records


def _record_socket(release, daemon):
    tap = Tap(daemon.folder / "tap", daemon.socket)
    for use in release.program.USES:
        use(tap.path)
    release.program.resume(tap.path, tap.cut)
    lines = [
        "# What this release's client sent for program.py: each frame's fields, then its base64.",
        *map(_spelt, tap.bodies()),
        "# Frames that no method of the client sends.",
        *(_spelt(msgpack.packb(fields)) for fields in _OTHER_FRAMES),
    ]
    path = release.folder / "frames.txt"
    path.write_text("\n".join(lines) + "\n", "utf-8")
    endings, shapes = frames.replay(daemon, frames.read_frames(path))
    return {
        "endings": {request: frames.spell_ending(answer) for request, answer in endings.items()},
        "answers": {kind: condensed(full) for kind, full in shapes.items()},
    }


def _spelt(body):
    fields = repr(frames.Frame(body))
    return f"# {fields[:500]}{'...' * (len(fields) > 500)}\n{base64.b64encode(body).decode()}"


def _laid_out(value, indent="", used=0):
    """Return JSON in which whatever fits on a line takes one."""
    flat, inner = json.dumps(value), indent + " "
    if used + len(flat) < _WIDTH or not isinstance(value, dict | list):
        return flat
    if isinstance(value, list):
        lines, brackets = [inner + _laid_out(item, inner, len(inner)) for item in value], "[]"
    else:
        heads = {f"{inner}{json.dumps(key)}: ": item for key, item in value.items()}
        lines = [head + _laid_out(item, inner, len(head)) for head, item in heads.items()]
        brackets = "{}"
    return f"{brackets[0]}\n" + ",\n".join(lines) + f"\n{indent}{brackets[1]}"


if __name__ == "__main__":
    main()
