//! The files that hold a domain's allocations. Each grows only at its end, and is closed with its last allocation.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use laneway_local::file::{grow, growing_file};
use laneway_local::system::random;
use laneway_plugin_api::{Result, system};
use rustix::process::{Pid, getpid};

use super::extent::Extent;

/// Up to this many allocations have a file each. More files than one also keep each file's list of locks short.
const FILES: usize = 16;
/// No extent ends beyond this.
pub const LONGEST: u64 = 1 << 62;
/// An allocation at least this long starts at a multiple of it, so that huge pages can back it.
const HUGE_PAGE: u64 = 2 << 20;

pub struct File {
    descriptor: OwnedFd,
    /// The unguessable part of its name.
    pub name: u64,
    owner: Pid,
}

impl File {
    /// Whether this is a forked child, which shares the file with its owner and must leave it as it is.
    pub fn is_inherited(&self) -> bool {
        getpid() != self.owner
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

pub fn file_name(name: u64) -> String {
    format!("laneway-region-{name:016x}")
}

/// The files that take more extents, each with its size.
#[derive(Default)]
pub struct Files(Vec<(Weak<File>, u64)>);

impl Files {
    /// Finds room for `length` bytes, which takes no memory yet.
    pub fn extend(&mut self, length: u64) -> Result<(Arc<File>, Extent)> {
        let process = getpid();
        self.0.retain(|(file, _)| file.upgrade().is_some_and(|file| file.owner == process));
        let alignment = if length >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let after = |size: u64| Extent { offset: size.next_multiple_of(alignment), length };
        let limit = system::file_size_limit().unwrap_or(LONGEST).min(LONGEST);
        let roomy = self.0.iter().enumerate().filter(|(_, (_, size))| after(*size).end() <= limit);
        let least_used = roomy.filter_map(|(at, (file, _))| Some((at, file.upgrade()?)));
        let least_used = least_used.min_by_key(|(_, file)| Arc::strong_count(file));

        let (at, file) = match least_used {
            Some(shared) if self.0.len() >= FILES => shared,
            _ => self.add(after(0)).or_else(|error| least_used.ok_or(error))?,
        };
        let size = &mut self.0[at].1;
        let extent = after(*size);
        grow(&*file, extent.end())?;
        *size = extent.end();
        Ok((file, extent))
    }

    /// Makes an empty file with room for `first`, and returns its place in the list too.
    fn add(&mut self, first: Extent) -> Result<(usize, Arc<File>)> {
        let name = random()?;
        let file = Arc::new(File { descriptor: growing_file(&file_name(name), first.end())?, name, owner: getpid() });
        if self.0.len() >= FILES {
            // All have reached the limit on a file's size, so the longest is of least use.
            self.0.sort_unstable_by_key(|&(_, size)| size);
            self.0.pop();
        }
        self.0.push((Arc::downgrade(&file), 0));
        Ok((self.0.len() - 1, file))
    }
}
