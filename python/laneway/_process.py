"""What this process has loaded and started."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from pathlib import Path


def bind_to(library: str) -> None:
    """The loader looks in a global library before a client's own, even one that the client's wheel has renamed."""
    ctypes.CDLL(library, os.RTLD_GLOBAL)


def is_on_laneway() -> bool:
    """Whether a client that is loaded now gets Laneway's libucp, from this installation or another."""
    libucp = _file_with(ctypes.CDLL(None), "ucp_init_version")
    # UCX's own libucp leaves this function to libucs.
    return libucp is not None and _file_with(ctypes.CDLL(libucp, os.RTLD_NOLOAD), "ucs_status_string") == libucp


def loaded_libucp() -> str | None:
    """The file of any libucp."""
    return min(_loaded("libucp[-.]"), default=None)


def started_ucx() -> str | None:
    """The folder of a UCX that has been used. A client loads UCX in any case, so that alone does not count."""
    for libucs in _loaded("libucs[-.]"):
        if _has_context(libucs):
            return os.path.dirname(libucs)
    # UCX loads its transports once it is used, and keeps them. Open MPI has one copy of UCX load them in any case.
    folders = {os.path.dirname(transport) for transport in _loaded("libuct_")}
    expected = 1 if _loaded("libopen-pal") else 0
    return " or ".join(sorted(folders)) if len(folders) > expected else None


def has_fork_server() -> bool:
    """Whether multiprocessing has a process to fork workers from, which keeps the environment that it began with."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return getattr(server, "_forkserver_pid", None) is not None


def _loaded(start_of_name: str) -> set[str]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return set(re.findall(rf" (/(?:.*/)?{start_of_name}[^/\n]*)$", maps, re.MULTILINE))


def _has_context(libucs: str) -> bool:
    """Whether this copy of UCX has a context open, by the tree in which it lists its objects."""
    try:
        look_up = ctypes.CDLL(libucs, os.RTLD_NOLOAD).ucs_vfs_path_get_info
    except (OSError, AttributeError):
        # Its file has gone, or it is too old to have the tree.
        return False
    # It fills a `ucs_vfs_path_info_t`, and returns a status of one byte.
    look_up.restype = ctypes.c_int8
    return not look_up(b"/ucp", (ctypes.c_size_t * 2)())


def _file_with(library: ctypes.CDLL, function: str) -> str | None:
    """The file in which a search from this library finds the function."""
    if not hasattr(library, function):
        return None
    # A `Dl_info`, whose first field is the file.
    about = (ctypes.c_char_p * 4)()
    ctypes.CDLL("libdl.so.2").dladdr(library[function], about)
    return os.fsdecode(about[0] or b"")
