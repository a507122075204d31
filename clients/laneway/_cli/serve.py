"""`laneway serve` and `laneway cluster` turn into another process, which reads the flags."""

import os
from typing import NoReturn

from laneway_abi.processes.children import environment, module_command


def exec_module(module: str, flags: list[str]) -> NoReturn:
    """Replace this process with a Python that runs `module` with these flags."""
    command = module_command(module, *flags)
    os.execve(command[0], command, environment())
