//! The archive, built once for each test program. `LANEWAY_TEST_DEBUG=1` makes it from a debug build.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::{Folder, LIMIT_IN_SECONDS, checkout, quoted};

static ARCHIVE: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut build = Command::new("timeout");
    build.arg(LIMIT_IN_SECONDS).arg(checkout("tools/archive"));
    build.args(std::env::var_os("LANEWAY_TEST_DEBUG").map(|_| "--debug"));
    let built = build.stderr(Stdio::inherit()).output().unwrap();
    assert!(built.status.success(), "{built:?}");
    String::from_utf8(built.stdout).unwrap().trim().into()
});

/// Unpacks the archive in a folder as the manual says. The folder's scripts then have its variables.
pub fn unpacked(folder: Folder) -> Folder {
    std::fs::copy(&*ARCHIVE, folder.path(ARCHIVE.file_name().unwrap().to_str().unwrap())).unwrap();
    let steps = quoted("docs/install.md", "The archive", "sh");
    let (unpack, variables) = steps.split_once('\n').unwrap();
    folder.run(unpack);
    folder.with(variables)
}

/// An ordinary user's folder, with the archive unpacked in it.
pub fn installed() -> Folder {
    unpacked(Folder::default().of_ordinary_user())
}
