"""Puts NIXL, UCXX and other clients of UCX on Laneway from inside Python, as `laneway run` does from outside."""

from __future__ import annotations

import atexit
import os
import sys
import warnings

from . import _command, _process

__all__ = ["BypassedWarning", "TooLateError", "enable"]

_CALL_FIRST = "Restart Python and call laneway.enable() first, or start it with `laneway run`."


class TooLateError(RuntimeError):
    """`enable` came after something that will stay on UCX."""


class BypassedWarning(RuntimeWarning):
    """Since `enable`, this process or the workers that it starts have gone back to UCX."""


def enable() -> None:
    """Has this process, and those that it starts from now on, use Laneway in place of UCX.

    Call it before importing NIXL, UCXX or mpi4py's MPI. If it is too late, it raises `TooLateError` and changes
    nothing. If something bypasses Laneway later, a `BypassedWarning` says so: in a notebook after that cell, and
    otherwise at exit. A second call, or one under `laneway run`, does no harm.
    """
    library, variables = _command.describe()
    if not _process.is_on_laneway():
        if ucx := _process.loaded_libucp():
            raise TooLateError(f"UCX is loaded already, as {ucx}. {_CALL_FIRST}")
        if _process.has_fork_server():
            raise TooLateError(f"multiprocessing's fork server is running, and would give workers UCX. {_CALL_FIRST}")
        _process.bind_to(library)
    os.environ.update(variables)
    _watch.start(variables)


class _Watch:
    """Warns once of each way in which Laneway is bypassed."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}
        self._told: set[str] = set()

    def start(self, variables: dict[str, str]) -> None:
        if not self._variables:
            atexit.register(self._check)
            if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
                shell.events.register("post_run_cell", lambda _: self._check())
        self._variables = variables

    def _check(self) -> None:
        faults = []
        # The command accepts some changes, such as a longer LD_PRELOAD.
        if _differing(self._variables):
            _, self._variables = _command.describe()
            for name in _differing(self._variables):
                faults.append(f"{name} has changed since laneway.enable(), so clients and workers may run on UCX.")
        if folder := _process.started_ucx():
            faults.append(f"Laneway was bypassed: UCX itself runs in this process, from {folder}.")
        for fault in faults:
            if fault not in self._told:
                self._told.add(fault)
                # No line of the program is to blame.
                warnings.warn_explicit(fault, BypassedWarning, "<laneway>", 0, __name__)


def _differing(variables: dict[str, str]) -> list[str]:
    return [name for name, value in variables.items() if os.environ.get(name) != value]


_watch = _Watch()
