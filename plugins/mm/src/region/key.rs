//! A region's key, and what a peer does with it.

use std::os::fd::{AsFd, OwnedFd};

use laneway_local::file::{Mapping, open_theirs, stale};
use laneway_local::system::{boot, decode, encode, failed, mix};
use laneway_plugin_api::{Code, Key, Result};
use rustix::fs::OFlags;

use super::extent::{Extent, FREED, Word};
use super::files::{LONGEST, file_name};

const KEY_VERSION: u64 = 2;

pub struct RegionKey {
    pub pid: u64,
    pub descriptor: u64,
    /// The unguessable part of the file's name.
    pub name: u64,
    pub extent: Extent,
    pub is_writable: bool,
    /// Zero in a key that gives no right.
    pub secret: u64,
}

impl RegionKey {
    pub fn encode(&self) -> Key {
        let RegionKey { pid, descriptor, name, extent: Extent { offset, length }, is_writable, secret } = *self;
        let words = [KEY_VERSION, boot(), pid, descriptor, name, offset, length, is_writable.into(), secret];
        Key::new(&encode(&words)).unwrap_or(Key::EMPTY)
    }

    pub fn decode(key: &Key) -> Result<RegionKey> {
        let damaged = || Code::Invalid.because("the key is cut short or damaged");
        let (version, words) = key.as_bytes().split_first_chunk().ok_or_else(damaged)?;
        let version = u64::from_le_bytes(*version);
        if version != KEY_VERSION {
            let text = format!("the key has mm version {version} and this side {KEY_VERSION}; run one release on both");
            return Err(Code::Invalid.because(text));
        }
        let [host, pid, descriptor, name, offset, length, writes, secret] = decode(words).ok_or_else(damaged)?;
        if host != boot() {
            return Err(Code::Unreachable.because("the key is from another host"));
        }
        if offset >= LONGEST || length >= LONGEST || writes > 1 {
            return Err(damaged());
        }
        Ok(RegionKey { pid, descriptor, name, extent: Extent { offset, length }, is_writable: writes == 1, secret })
    }

    /// What the owner keeps after the region's bytes for as long as this key is good. It is never zero.
    pub fn stamp(&self) -> u64 {
        mix(self.secret, [self.extent.offset, self.extent.length, self.is_writable.into()]).max(1)
    }

    pub fn map(&self) -> Result<Mapping> {
        if self.secret == 0 {
            return Err(Code::Denied.because("the memory's owner gives peers no right to it"));
        }
        let file = self.open(if self.is_writable { OFlags::RDWR } else { OFlags::RDONLY })?;
        let stamp = self
            .extent
            .hold(file.as_fd())
            .and_then(|()| self.extent.read(file.as_fd(), Word::stamp_for(self.is_writable)));
        if stamp.map_err(|errno| failed("hold a peer's memory", errno))? != self.stamp() {
            return Err(stale());
        }
        Mapping::part(file, self.extent.offset, self.extent.length.max(1) as usize, self.is_writable)
    }

    /// Follows the end of a mapping. If the owner has freed the region meanwhile, it had to leave the memory.
    pub fn reclaim_if_freed(&self) {
        let Ok(file) = self.open(OFlags::RDWR) else { return };
        if self.extent.read(file.as_fd(), Word::State) == Ok(FREED) {
            self.extent.reclaim(file.as_fd());
        }
    }

    fn open(&self, rights: OFlags) -> Result<OwnedFd> {
        open_theirs(self.pid, self.descriptor, &file_name(self.name), rights)
    }
}
