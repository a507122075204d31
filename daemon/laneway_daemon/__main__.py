"""The daemon starts here, when `laneway serve` replaces itself with this module."""

import logging
import os
import resource
import signal
import sys
from functools import partial

import uvloop

from laneway_abi.errors import Error
from laneway_abi.processes.children import (
    EXIT_BAD_SETTINGS,
    EXIT_CANNOT_START,
    die_with_parent,
    importing,
)
from laneway_daemon.child import TEXT_PROCESS, WORKER, start_early
from laneway_daemon.configuration import read_configuration
from laneway_daemon.doors.keys import keys_for
from laneway_daemon.doors.listeners import open_listeners, turn_away
from laneway_daemon.observe.logs import start_logging
from laneway_daemon.packer import Packer, prepare_task
from laneway_daemon.served import ServedModels
from laneway_daemon.settings import SettingsError
from laneway_daemon.systemd import inherited_listeners

log = logging.getLogger("laneway")


def main() -> int:
    """Read the settings, open the listeners, serve until stopped, and return the exit status."""
    die_with_parent(signal.SIGTERM)
    signal.signal(signal.SIGHUP, lambda *_: None)  # until there is anything to reload
    start_logging("info")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    inherited = inherited_listeners()
    try:
        read_settings = partial(read_configuration, sys.argv[1:], os.environ)
        settings, models_file = read_settings()
        start_logging(settings.log_level)
        keys = keys_for(settings)
        with open_listeners(settings, inherited) as listeners:
            # An only model loads now, and its processes start while the rest is imported.
            served, first = ServedModels(settings), None
            if model := served.first_to_load():
                first = model.name, Packer(prepare_task(settings, model.spec))
                if not model.spec.needs_llama_cpp:
                    start_early(TEXT_PROCESS)
                    start_early(WORKER)
            with importing():
                from laneway_daemon.lifecycle import serve

            uvloop.run(
                serve(served, lambda: read_settings().settings, models_file, listeners, keys, first)
            )
    except (SettingsError, Error) as error:
        log.error("%s", error)
        turn_away(inherited)
        return EXIT_CANNOT_START if isinstance(error, Error) else EXIT_BAD_SETTINGS
    return 0


if __name__ == "__main__":
    sys.exit(main())
