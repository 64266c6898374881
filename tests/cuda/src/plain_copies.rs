//! `cuMemcpy` and `cuMemset`, which leave their work on the default stream unless they are told not to.

use crate::memory::Kind;
use crate::state::{Driver, INVALID_VALUE, NOT_SUPPORTED, Result, require};
use crate::streams::Work;

/// The flag of a context.
pub const SYNC_MEMOPS: u32 = 0x80;

impl Driver {
    fn issue_plain(&mut self, work: Work, addresses: &[u64]) -> Result {
        self.issue(0, work)?;
        let has_attribute = |&address: &u64| self.range_at(address).is_some_and(|(_, range)| range.sync_memops);
        if self.contexts[&self.current()?.0].flags & SYNC_MEMOPS == 0 && !addresses.iter().any(has_attribute) {
            return Ok(());
        }
        self.end_of(0).and_then(|end| self.finish(&end))
    }
}

functions! {
    fn cuMemcpyDtoD_v2(driver, destination: u64, source: u64, length: usize) {
        driver.issue_plain(Work::Copy([source, destination, length as u64]), &[source, destination])?;
    }

    fn cuMemsetD8_v2(driver, address: u64, byte: u8, length: usize) {
        driver.issue_plain(Work::Fill(address, vec![byte; length]), &[address])?;
    }

    // The only attribute is `SYNC_MEMOPS`. Pooled memory takes it, to no sure effect.
    fn cuPointerSetAttribute(driver, value: &u32, name: u32, address: u64) {
        let range = driver.ranges.get_mut(&address).filter(|_| name == 6).ok_or(INVALID_VALUE)?;
        require(range.kind != Kind::Virtual, NOT_SUPPORTED)?;
        range.sync_memops = *value != 0 && !matches!(range.kind, Kind::Pooled(_));
    }
}
