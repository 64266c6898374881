//! Noticing a library that was copied only in part. The dynamic loader would map it, and die of SIGBUS.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

const MAGIC_OF_64_BITS: &[u8] = b"\x7fELF\x02";
const LOADED_SEGMENT: u32 = 1;

/// The file's length and the length that its segments need, if that is more. Other faults are the loader's to name.
pub(super) fn shortfall(file: &Path) -> Option<(u64, u64)> {
    let file = File::open(file).ok()?;
    let header: [u8; 64] = read(&file, 0).filter(|header| header.starts_with(MAGIC_OF_64_BITS))?;
    let table = u64::from_ne_bytes(field(&header, 32));
    let [stride, count] = [54, 56].map(|at| u64::from(u16::from_ne_bytes(field(&header, at))));
    let segments = (0..count).map_while(|at| read::<40>(&file, table.checked_add(at * stride)?));
    let ends = segments.filter(|segment| u32::from_ne_bytes(field(segment, 0)) == LOADED_SEGMENT).map(|segment| {
        let [offset, size] = [8, 32].map(|at| u64::from_ne_bytes(field(&segment, at)));
        offset.saturating_add(size)
    });
    let (has, needs) = (file.metadata().ok()?.len(), ends.max()?);
    (has < needs).then_some((has, needs))
}

fn read<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|byte| bytes[at + byte])
}
