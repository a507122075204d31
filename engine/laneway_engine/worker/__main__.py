"""The worker's entry point: python -m laneway_engine.worker FD"""

import sys

import laneway_engine
from laneway_abi.confinement import confine
from laneway_abi.processes import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    confined = confine(laneway_engine.__path__)

    from laneway_engine.worker.serve import serve  # only now: importing NumPy may start a thread

    sys.exit(serve(int(sys.argv[1]), confined))
