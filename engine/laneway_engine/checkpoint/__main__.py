"""The packer is a short-lived process that looks after models' files, so a worker only reads.

It reads a `PackerTask` as JSON from standard input. It prints the outcome as JSON, or else the
reason why not and exits 1. Progress goes to standard error.
"""

import json
import sys

import msgspec

from laneway_abi.processes import packer as tasks
from laneway_abi.processes.children import die_with_parent
from laneway_engine.checkpoint.prepare import Preparation
from laneway_engine.contract import LoadError


def perform(task: tasks.PackerTask) -> object:
    """Return a task's outcome. Only `Prepare` is waited for at a start, so the rest import late."""
    match task:
        case tasks.Fetch():
            Preparation(task).fetch()
            return None
        case tasks.Prepare():
            return Preparation(task).run()
        case tasks.Describe():
            from laneway_engine.checkpoint.describe import describe

            return [describe(model, task.folders) for model in task.models]
        case tasks.ListOllama():
            from laneway_engine.checkpoint.ollama.store import list_sources

            return list_sources()
        case tasks.Clean():
            from laneway_engine.checkpoint.clean import clean

            return clean(task)


def main() -> int:
    """Perform the task on standard input, print its outcome, and return the exit status."""
    die_with_parent()
    task = msgspec.convert(json.load(sys.stdin), tasks.PackerTask)
    try:
        outcome = perform(task)
    except (LoadError, OSError) as error:
        print(error)
        return 1
    print(msgspec.json.encode(outcome).decode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
