"""`laneway serve` turns into the daemon's own process, which reads the flags."""

import os
from typing import NoReturn

from laneway_abi.processes import environment, module_command


def become_daemon(flags: list[str]) -> NoReturn:
    command = module_command("laneway_daemon", *flags)
    os.execve(command[0], command, environment())
