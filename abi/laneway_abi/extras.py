"""An optional part of Laneway that is not installed is reported with the command that adds it."""

import shlex
import sys


def missing_extra(needer: str, extra: str, *, for_gpu: bool = False) -> str:
    """Return a message that the feature `needer` needs a pip extra, and how to install it.

    With `for_gpu`, the command is the one of `gpu_build_advice`.
    """
    lack = f"{needer} needs the extra `{extra}`"
    if for_gpu:
        return f"{lack}; {gpu_build_advice(installed=False)}"
    return f"{lack}; add it with: {_install_command(extra)}"


def gpu_build_advice(*, installed: bool) -> str:
    """Return a clause that ends with the command to build llama.cpp for a GPU.

    The command passes over any build in pip's cache. One that is installed is replaced, and its
    dependencies, which Laneway shares, are left as they are.
    """
    options = ["--no-cache-dir", *["--force-reinstall", "--no-deps"] * installed]
    return (
        "build it for a GPU with this command, or for CUDA with GGML_CUDA in place of GGML_VULKAN: "
        f"CMAKE_ARGS=-DGGML_VULKAN=on {_install_command('gguf', *options)}"
    )


def _install_command(extra: str, *options: str) -> str:
    """Return the pip command that installs an extra.

    It names this interpreter and the extra's own packages, so it works anywhere. Asking for
    `laneway[extra]` would send another environment's pip to an index for that name.
    """
    from importlib.metadata import requires  # slow to import

    parts = (line.partition(";") for line in requires("laneway") or ())
    packages = [package.strip() for package, _, marker in parts if f'"{extra}"' in marker]
    return shlex.join([sys.executable, "-m", "pip", "install", *options, *packages])
