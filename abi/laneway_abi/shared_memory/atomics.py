"""These functions call atomics.c, which has the ordered loads and stores that Python lacks."""

import ctypes
from ctypes import POINTER, c_size_t, c_uint64, c_void_p
from importlib.resources import files

# These calls take nanoseconds, so they keep the GIL.
_library = ctypes.PyDLL(str(files("laneway_abi.shared_memory") / "liblaneway_atomics.so"))

load = _library.lw_load
load.argtypes, load.restype = [c_void_p], c_uint64

is_set = _library.lw_is_set  # for a C library to call back, with a word's address or null

store = _library.lw_store
store.argtypes, store.restype = [c_void_p, c_uint64], None

slot_write = _library.lw_slot_write
slot_write.argtypes, slot_write.restype = [c_void_p, c_uint64, c_void_p, c_size_t], None

slot_read = _library.lw_slot_read
slot_read.argtypes, slot_read.restype = [c_void_p, c_uint64, c_void_p, POINTER(c_size_t)], c_uint64
