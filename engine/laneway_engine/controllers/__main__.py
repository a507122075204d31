"""The spawner starts here, as `python -m laneway_engine.controllers FD`."""

import sys

import laneway_engine
from laneway_abi.processes.children import die_with_parent
from laneway_abi.processes.confinement import confine

if __name__ == "__main__":
    die_with_parent()
    confine(laneway_engine.__path__)

    from laneway_engine.controllers.spawner import serve

    serve(int(sys.argv[1]))
