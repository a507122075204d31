"""A text process starts here, and confines itself before it imports anything large.

usage: python -m laneway_daemon.text FD [GGUF...]
"""

import resource
import sys
from contextlib import suppress

import laneway_daemon
from laneway_abi.processes.children import die_with_parent, importing
from laneway_abi.processes.confinement import confine

_MEMORY_LIMIT_BYTES = 2 * 2**30  # a template that builds a huge string fails, and not the machine

if __name__ == "__main__":
    die_with_parent()
    with suppress(ValueError):  # the limit is already lower
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    confined = confine([*laneway_daemon.__path__, *sys.argv[2:]])

    with importing():
        from laneway_daemon.text.serve import serve

    with suppress(ConnectionError):
        serve(int(sys.argv[1]), confined)
