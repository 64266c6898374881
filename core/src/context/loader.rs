//! Finding plugins.

use std::path::PathBuf;

use laneway_plugin_api::abi::Entry;
use laneway_plugin_api::host::Plugin;

pub(super) struct Found {
    pub name: String,
    /// Absent if it is built in.
    pub file: Option<PathBuf>,
    pub plugin: Result<Plugin, String>,
}

/// Loads the first plugin of each name that works, from the folders in order and then from `built_in`.
/// Those that failed before it are listed too.
///
/// # Safety
/// All of them must keep the plugin ABI.
pub(super) unsafe fn find(folders: &[PathBuf], built_in: &[Entry]) -> Vec<Found> {
    let mut found: Vec<Found> = Vec::new();
    let is_taken = |found: &[Found], name: &str| found.iter().any(|it| it.name == name && it.plugin.is_ok());
    for folder in folders {
        let entries = std::fs::read_dir(folder)
            .inspect_err(|cause| log!(warn, "cannot read {folder:?}, which is on the plugin path: {cause}"));
        for entry in entries.into_iter().flatten().flatten() {
            let file_name = entry.file_name();
            let Some(name) = file_name.to_str().and_then(Plugin::name_in).filter(|name| !is_taken(&found, name)) else {
                continue;
            };
            let file = entry.path();
            let plugin = if file.is_file() {
                // SAFETY: the caller vouches for the libraries on the path.
                unsafe { Plugin::load(&file, name) }.map_err(|cause| format!("cannot load it: {cause}"))
            } else {
                Err("it is not a regular file".into())
            };
            found.push(Found { name: name.into(), file: Some(file), plugin });
        }
    }
    for &entry in built_in {
        // SAFETY: the caller vouches for the built-in plugins.
        let plugin = unsafe { Plugin::link(entry) }.map_err(|cause| format!("cannot load it: {cause}"));
        let name = plugin.as_ref().map_or("unnamed", Plugin::name).to_string();
        if !is_taken(&found, &name) {
            found.push(Found { name, file: None, plugin });
        }
    }
    found.sort_by(|a, b| a.name.cmp(&b.name));
    found
}
