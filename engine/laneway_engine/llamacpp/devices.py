"""This finds the GPUs that llama.cpp will use, and explains a lack of them or of their memory."""

import re
from collections.abc import Sequence
from ctypes import CDLL, byref, c_char_p, c_size_t, c_void_p
from typing import NamedTuple

import llama_cpp

from laneway_abi.extras import gpu_build_advice
from laneway_abi.llama import LlamaError
from laneway_abi.quantities import format_bytes
from laneway_engine.contract import LoadError

_DISCRETE, _INTEGRATED = 1, 2  # ggml's types of device
# A build has its back end's entry point even where that back end finds no driver.
_ENTRY_POINTS = {
    "Vulkan": "ggml_backend_vk_reg",
    "CUDA or HIP": "ggml_backend_cuda_reg",
    "SYCL": "ggml_backend_sycl_reg",
    "OpenCL": "ggml_backend_opencl_reg",
}
_FAILED_ALLOCATION = re.compile(r"failed to allocate (\S+) buffer of size (\d+)")

# llama-cpp-python does not bind ggml's functions, but its library links to them.
_ggml = CDLL(llama_cpp.llama_cpp._lib._name)
_ggml.ggml_backend_dev_count.restype = c_size_t
_ggml.ggml_backend_dev_get.restype = c_void_p
_ggml.ggml_backend_dev_name.restype = _ggml.ggml_backend_dev_description.restype = c_char_p


class Gpu(NamedTuple):
    """This describes one of llama.cpp's devices, as it was before the model was loaded."""

    name: str  # llama.cpp's own, such as Vulkan0
    description: str  # the driver's
    free_bytes: int
    total_bytes: int

    def __str__(self) -> str:
        """Return the device as a status or an error names it."""
        return f"{self.name}: {self.description}"


def find_gpus() -> list[Gpu]:
    """Return the discrete GPUs, or else the integrated ones, which is llama.cpp's own choice.

    Raise LoadError if there is none, and say whether the build or the machine lacks it.
    """
    llama_cpp.llama_supports_gpu_offload()  # this loads any back ends that are plug-ins
    count = _ggml.ggml_backend_dev_count()
    devices = [c_void_p(_ggml.ggml_backend_dev_get(c_size_t(index))) for index in range(count)]
    for kind in (_DISCRETE, _INTEGRATED):
        if gpus := [_describe(d) for d in devices if _ggml.ggml_backend_dev_type(d) == kind]:
            return gpus
    refusal = "--gpu-layers: llama.cpp finds no GPU"
    if built := [name for name, symbol in _ENTRY_POINTS.items() if hasattr(_ggml, symbol)]:
        raise LoadError(
            f"{refusal}, though it was built for {' and '.join(built)}; check that the GPU's "
            "driver is installed and that this user may open the device, or use --gpu-layers 0"
        )
    advice = gpu_build_advice(installed=True)
    raise LoadError(f"{refusal}, because it was built without GPU support; {advice}")


def _describe(device: c_void_p) -> Gpu:
    """Return the names and the memory of one of ggml's devices."""
    free, total = c_size_t(), c_size_t()
    _ggml.ggml_backend_dev_memory(device, byref(free), byref(total))
    return Gpu(
        _ggml.ggml_backend_dev_name(device).decode(),
        _ggml.ggml_backend_dev_description(device).decode(errors="replace").strip(),
        free.value,
        total.value,
    )


def explain_failure(error: LlamaError, gpus: Sequence[Gpu], remedy: str) -> str:
    """Return the message for a failure, which gives `remedy` if a GPU ran out of memory."""
    failed_bytes = dict(_FAILED_ALLOCATION.findall("\n".join(error.logged)))
    for gpu in gpus:
        if gpu.name in failed_bytes:
            return (
                f"the GPU is out of memory, so llama.cpp cannot {error.doing}; {remedy}. {gpu} "
                f"refused {format_bytes(int(failed_bytes[gpu.name]))} more, and had "
                f"{format_bytes(gpu.free_bytes)} of {format_bytes(gpu.total_bytes)} free before "
                "the model was loaded"
            )
    return str(error)
