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
    return _loaded("libucp[-.]")


def started_ucx() -> str | None:
    """The file of one of UCX's transports. A client loads UCX in any case, but UCX loads these only if it is used."""
    # Open MPI has them loaded too, to see whether it could use them without libucp.
    return None if _loaded("libopen-pal") else _loaded("libuct_")


def has_fork_server() -> bool:
    """Whether multiprocessing has a process to fork workers from, which keeps the environment that it began with."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return getattr(server, "_forkserver_pid", None) is not None


def _loaded(start_of_name: str) -> str | None:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found = re.search(rf" (/(?:.*/)?{start_of_name}[^/\n]*)$", maps, re.MULTILINE)
    return found[1] if found else None


def _file_with(library: ctypes.CDLL, function: str) -> str | None:
    """The file in which a search from this library finds the function."""
    if not hasattr(library, function):
        return None
    # A `Dl_info`, whose first field is the file.
    about = (ctypes.c_char_p * 4)()
    ctypes.CDLL("libdl.so.2").dladdr(library[function], about)
    return os.fsdecode(about[0] or b"")
