"""The `laneway` command that was installed with this package. It alone decides what puts a process on Laneway."""

from __future__ import annotations

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path


def describe() -> tuple[str, dict[str, str]]:
    """The libucp that `laneway run` would preload for this program, and the variables that it would set."""
    words = [_find(), "run", "--describe", "--", sys.executable or "python"]
    ended = subprocess.run(words, env=os.environ, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if ended.returncode != 0:
        raise RuntimeError(f"`laneway run` ended with status {ended.returncode}: {os.fsdecode(ended.stderr).strip()}")
    library, *fields, _ = os.fsdecode(ended.stdout).split("\0")
    return library, dict(zip(fields[::2], fields[1::2]))


def _find() -> str:
    """Never by PATH, which in a notebook often leads to another environment."""
    site = Path(__file__).parents[1]
    # `pip install --target` moves the command after it has recorded its place.
    if (moved := site / "bin/laneway").is_file():
        return str(moved)
    for installed in metadata.distributions(name="laneway", path=[str(site)]):
        for file in installed.files or []:
            if file.match("bin/laneway"):
                return str(file.locate())
    raise RuntimeError(f"the package in {site} has no `laneway` command; install it again with pip")
