//! A peer's allocations, mapped so that its offers and fetches there are copied with no system call.
//!
//! Windows are parts of the peer's files, however many allocations lie in them. They hold no lock, so memory that its owner
//! frees returns at once. Only the bytes of a claimed piece are ever touched, and those are not freed before the claim ends.

use std::ops::Range;
use std::time::{Duration, Instant};

use laneway_local::file::{Mapping, open_theirs};
use rustix::fs::{OFlags, fstat};

use crate::region::{Home, file_name};

/// Windows start at multiples of this, and overlap by more than a piece.
const STRIDE: u64 = 256 << 20;
const OVERLAP: u64 = 64 << 20;
/// The most of one link. One makes way for another only once it has been idle for so long, since mapping is slow.
const MOST: usize = 64;
const IDLE: Duration = Duration::from_secs(1);

struct Window {
    /// The file's name, the offset in it, and whether it is writable.
    key: (u64, u64, bool),
    /// `None` if the file cannot be mapped.
    mapping: Option<Mapping>,
    used_at: Instant,
}

#[derive(Default)]
pub struct Windows(Vec<Window>);

impl Windows {
    /// Where `bytes` of a message at `home` in the process `pid` are mapped, until the next call.
    pub fn find(&mut self, pid: u64, home: Home, bytes: Range<usize>, writes: bool, now: Instant) -> Option<*mut u8> {
        let start = home.offset.checked_add(bytes.start as u64)?;
        let (key, within) = ((home.name, start - start % STRIDE, writes), (start % STRIDE) as usize);
        let end = Some(within + bytes.len()).filter(|&end| end as u64 <= STRIDE + OVERLAP)?;
        let map = || Window { key, mapping: map(pid, home, key.1, writes), used_at: now };
        let at = match self.0.iter().position(|window| window.key == key) {
            Some(at) => at,
            None => {
                if self.0.len() == MOST {
                    self.0.swap_remove(self.0.iter().position(|window| now - window.used_at > IDLE)?);
                }
                self.0.push(map());
                self.0.len() - 1
            }
        };
        let window = &mut self.0[at];
        // The file has grown since.
        if window.mapping.as_ref()?.length() < end {
            *window = map();
        }
        window.used_at = now;
        window.mapping.as_ref().filter(|it| end <= it.length()).map(|it| it.base().wrapping_add(within))
    }
}

#[cold]
fn map(pid: u64, home: Home, offset: u64, writes: bool) -> Option<Mapping> {
    let rights = if writes { OFlags::RDWR } else { OFlags::RDONLY };
    let file = open_theirs(pid, home.descriptor.into(), &file_name(home.name), rights).ok()?;
    let length = (fstat(&file).ok()?.st_size as u64).checked_sub(offset)?.min(STRIDE + OVERLAP);
    Mapping::part(file, offset, length as usize, writes).ok()
}
