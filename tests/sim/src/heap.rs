//! An allocator for tests, which makes leaks, greed and late reads show.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// The strictest alignment that a simulated device asks for.
const LINE: usize = 64;
/// Room to move a buffer to any place within a line, and to note how far that was.
const SLACK: usize = 2 * LINE;
const FREED: u8 = 0xdf;
/// A block this large is a mapping of its own: zeroed only where it is touched, and gone once it is freed.
const LARGE: usize = 1 << 20;

thread_local! {
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

/// Counts each thread's bytes, and overwrites buffers of bytes as they are freed. Their alignment, which decides
/// routes, follows from their size alone, so that a run repeats whatever ran before it.
pub struct Heap;

impl Heap {
    /// What this thread has allocated, less what it has freed.
    pub fn live() -> isize {
        LIVE.get()
    }

    /// Runs `work`, and returns the most bytes that it had on this thread at once.
    pub fn peak_of(work: impl FnOnce()) -> usize {
        let before = LIVE.get();
        PEAK.set(before);
        work();
        (PEAK.get() - before) as usize
    }
}

fn count(change: isize) {
    LIVE.set(LIVE.get().wrapping_add(change));
    PEAK.set(PEAK.get().max(LIVE.get()));
}

fn widened(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(layout.size() + SLACK, 1).ok().filter(|_| layout.align() == 1)
}

fn is_mapped(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= 4096
}

fn allocate(layout: Layout, system: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
    if is_mapped(layout) {
        let (anywhere, rights) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let mapped = unsafe { mmap_anonymous(anywhere, layout.size(), rights, MapFlags::PRIVATE) };
        return mapped.inspect(|_| count(layout.size() as isize)).unwrap_or(std::ptr::null_mut()).cast();
    }
    let base = system(widened(layout).unwrap_or(layout));
    if base.is_null() {
        return base;
    }
    count(layout.size() as isize);
    if widened(layout).is_none() {
        return base;
    }
    let lead = LINE - base.addr() % LINE + layout.size() % 4 * 16;
    // SAFETY: the lead is at least 1, and less than the slack.
    unsafe {
        base.add(lead - 1).write(lead as u8);
        base.add(lead)
    }
}

// SAFETY: every block is a mapping, or lies within one of the system's, and goes back with the layout that it had.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is at least as large as the caller's.
        allocate(layout, |layout| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        allocate(layout, |layout| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: `allocate` made the block, and noted the lead of a widened one just before it.
        unsafe {
            if is_mapped(layout) {
                return munmap(block.cast(), layout.size()).unwrap_or_default();
            }
            let Some(wide) = widened(layout) else { return System.dealloc(block, layout) };
            block.write_bytes(FREED, layout.size());
            System.dealloc(std::hint::black_box(block).sub(block.sub(1).read().into()), wide);
        }
    }
}
