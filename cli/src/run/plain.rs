//! Paths that the loader and launchers can carry.
//!
//! The loader splits its list at spaces and colons, and expands dollars. Launchers split at spaces too, and pass paths
//! through a shell. Neither has a way to quote, so a file at any other path is named by a link.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;

/// Where the link may go, the best first: other hosts are likely to share the home. A folder such as /tmp will never
/// do. The path also reaches hosts where nothing has checked it, and there any user could have made it first.
const PLACES: [(&str, &str); 3] =
    [("XDG_CACHE_HOME", "laneway"), ("HOME", ".cache/laneway"), ("XDG_RUNTIME_DIR", "laneway")];

/// The file's own path if that is plain, or else that of a link to it.
pub fn path(file: &Path) -> Result<String> {
    if let Ok(path) = as_plain(file) {
        return Ok(path.into());
    }
    let mut refusals = String::new();
    for (variable, below) in PLACES {
        let Some(base) = env::var_os(variable).map(PathBuf::from).filter(|it| it.is_absolute()) else { continue };
        match link(file, &base, below) {
            Ok(link) => return Ok(link),
            Err(cause) => refusals += &format!("\n  {variable}: {cause:#}"),
        }
    }
    bail!(
        "the loader cannot take the path {file:?}, and there is no place for a link to it; \
         set XDG_CACHE_HOME to a folder of your own{refusals}"
    )
}

fn as_plain(path: &Path) -> Result<&str> {
    let plain = path.to_str().filter(|path| path.chars().all(|it| it.is_alphanumeric() || "/._+-@,".contains(it)));
    plain.with_context(|| format!("{path:?} has more than letters, digits and any of /._+-@,"))
}

/// Every run of one installation, on any host, gives a file the same link.
fn link(file: &Path, base: &Path, below: &str) -> Result<String> {
    let folder = base.join(below);
    as_plain(&folder)?;
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("cannot make {folder:?}"))?;
    // Both ways to it count: the one that is written, and the one behind any links.
    for way in [&folder, &folder.canonicalize()?] {
        ensure_private(way, base)?;
    }

    let name = file.file_name().and_then(|name| as_plain(name.as_ref()).ok()).unwrap_or("laneway");
    let link = folder.join(format!("{:016x}-{name}", BuildHasherDefault::<DefaultHasher>::new().hash_one(file)));
    match symlink(file, &link) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => bail!("cannot make {link:?}: {cause}"),
        _ => ensure!(link.read_link().is_ok_and(|target| target == file), "{link:?} is in the way; remove it"),
    }
    as_plain(&link).map(String::from)
}

/// Requires that the folder is this user's alone, and that a stranger cannot put another in its place.
fn ensure_private(folder: &Path, base: &Path) -> Result<()> {
    let user = rustix::process::geteuid().as_raw();
    let has = |path: &Path, bits| path.metadata().map(|it| Mode::from_raw_mode(it.mode()).intersects(bits));
    ensure!(folder.metadata()?.uid() == user, "{folder:?} is another user's");
    ensure!(!has(folder, Mode::WGRP | Mode::WOTH)?, "others can write in {folder:?}");
    ensure!(!has(base, Mode::WOTH)?, "anyone can write in {base:?}");
    for (entry, parent) in folder.ancestors().zip(folder.ancestors().skip(1)) {
        // In a sticky folder, only an entry's owner can replace it.
        let is_guarded = has(parent, Mode::SVTX)? && [0, user].contains(&entry.symlink_metadata()?.uid());
        ensure!(is_guarded || !has(parent, Mode::WOTH)?, "anyone can write in {parent:?}");
    }
    Ok(())
}
