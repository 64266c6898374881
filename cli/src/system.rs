//! What the kernel says of this host and this process.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Where the kernel lists its RDMA adapters.
pub const ADAPTERS: &str = "/sys/class/infiniband";

pub fn own_file() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this command's own file")
}

/// A small file's text, unless it has none.
pub fn fact(file: impl AsRef<Path>) -> Option<String> {
    let text = String::from_utf8_lossy(&std::fs::read(file).ok()?).trim().to_owned();
    (!text.is_empty()).then_some(text)
}

/// The first word after `name` and a colon, in a file such as `/proc/meminfo`.
pub fn field(file: impl AsRef<Path>, name: &str) -> Option<String> {
    let text = fact(file)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(String::from)
}

/// The names in a folder, in order.
pub fn entries(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = folder.as_ref().read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// The bytes of memory that both the host and this process's control group allow.
pub fn available_memory() -> Option<u64> {
    let kib = field("/proc/meminfo", "MemAvailable").and_then(|kib| kib.parse::<u64>().ok());
    let group = fact("/proc/self/cgroup").and_then(|groups| group_limit(Path::new("/sys/fs/cgroup"), &groups));
    kib.map(|kib| kib << 10).into_iter().chain(group).min()
}

/// The lowest limit on memory of this process's control group and those above it, in either version.
fn group_limit(root: &Path, memberships: &str) -> Option<u64> {
    let places = memberships.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some((root.to_owned(), group, "memory.max")),
        [_, "memory", group] => Some((root.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let limits = places.flat_map(|(root, group, file)| {
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(move |group| fact(root.join(group).join(file))?.parse().ok())
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::group_limit;

    #[test]
    fn the_lowest_limit_of_any_group_above_counts() {
        let root = tempfile::tempdir().unwrap();
        let limits =
            [("job/memory.max", "500"), ("job/step/memory.max", "max"), ("memory/old/memory.limit_in_bytes", "700")];
        for (file, limit) in limits.map(|(file, limit)| (root.path().join(file), limit)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, limit).unwrap();
        }
        let found = ["0::/job/step", "5:cpu:/job\n4:memory:/old", "0::/"].map(|it| group_limit(root.path(), it));
        assert_eq!(found, [Some(500), Some(700), None]);
    }
}
