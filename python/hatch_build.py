"""Fills the wheel from the archive, at paths where the command finds its files."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The layers go beside the command, as after `cargo install`, since `pip install --target` leaves out all of lib. The
# plugins that are linked in then serve.
LAYERS = {"libucc.so.1": "libucc-laneway", "libucp.so.0": "libucp-laneway"}
FOLDERS = ["lib/laneway", "share/bash-completion", "share/fish", "share/man", "share/zsh"]


class FromArchive(BuildHookInterface[Any]):
    """Builds the archive for this host, unless TOOLS_ARCHIVE_OPTIONS has other options for tools/archive."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("Laneway has no editable install, since nearly all of it is compiled; leave out -e")
        if not shutil.which("cargo"):
            raise SystemExit("building Laneway takes Rust's cargo, which is not on PATH: see https://rustup.rs")
        options = os.environ.get("TOOLS_ARCHIVE_OPTIONS", "--native").split()
        archive = subprocess.check_output([Path(self.root, "tools/archive"), *options]).rstrip(b"\n")
        self.scratch = tempfile.TemporaryDirectory()
        prefix = self.scratch.name
        subprocess.run(["tar", "-xf", archive, "--strip-components=1", "--directory", prefix], check=True)
        for file, name in LAYERS.items():
            os.rename(f"{prefix}/lib/laneway/{file}", f"{prefix}/bin/{name}")
        build_data["shared_scripts"] = {f"{prefix}/bin": "/"}
        build_data["shared_data"] = {f"{prefix}/{folder}": folder for folder in FOLDERS}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
