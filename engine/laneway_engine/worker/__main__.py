"""A worker process starts here, and confines itself before it imports anything large.

usage: python -m laneway_engine.worker FD [GGUF... | --unconfined]
"""

import sys

import laneway_engine
from laneway_abi.processes.children import UNCONFINED, die_with_parent, importing
from laneway_abi.processes.confinement import confine

if __name__ == "__main__":
    die_with_parent()
    confined = sys.argv[2:] != [UNCONFINED] and confine([*laneway_engine.__path__, *sys.argv[2:]])

    with importing():  # only now: importing NumPy may start a thread
        from laneway_engine.worker.serve import serve

    sys.exit(serve(int(sys.argv[1]), confined))
