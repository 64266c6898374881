//! Which pages of a region that is paged on demand the adapter has.

use std::collections::BTreeSet;
use std::ops::Range;

const PAGE: usize = 4096;

#[derive(Default)]
pub struct Present(BTreeSet<usize>);

fn pages(start: usize, length: usize) -> Range<usize> {
    start / PAGE..(start + length).div_ceil(PAGE)
}

impl Present {
    /// Maps a range, and counts the pages that were missing.
    pub fn map(&mut self, start: usize, length: usize) -> usize {
        pages(start, length).filter(|&page| self.0.insert(page)).count()
    }

    /// Maps those pages of a range that the process has.
    pub fn map_resident(&mut self, start: usize, length: usize) {
        let pages = pages(start, length);
        let mut states = vec![0_u8; pages.len()];
        // SAFETY: there is a byte for each page, and the call only looks at the range.
        unsafe { libc::mincore((pages.start * PAGE) as _, pages.len() * PAGE, states.as_mut_ptr()) };
        self.0.extend(pages.zip(states).filter(|(_, state)| state & 1 != 0).map(|(page, _)| page));
    }
}
