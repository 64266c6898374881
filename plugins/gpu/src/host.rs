//! Addresses that are surely host memory, which spares a question to the driver.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::LazyLock;
use std::{fs, ptr, slice};

/// The main thread's stack has no fixed end, but the kernel keeps other mappings at least twice this far from its top.
const DEEPEST_STACK: usize = 64 << 20;
/// Only this much of the heap is remembered: a longer one may shrink, and leave addresses that the driver then maps.
const LASTING_HEAP: usize = 1 << 30;
/// The heap's end is not asked for an address beyond this. Under UCX's memory hooks, asking is a system call.
const LONGEST_HEAP: usize = 1 << 38;

struct Layout {
    heap_start: usize,
    /// The main thread's stack and the program's static data.
    fixed: Vec<Range<usize>>,
    /// The gap from the heap and the static data up to the stack, where the kernel puts mappings.
    between: Range<usize>,
}

static LAYOUT: LazyLock<Layout> = LazyLock::new(|| {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let find = |name| {
        let line = maps.lines().find(|line| line.split_whitespace().nth(5) == Some(name))?;
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16).ok());
        Some(bounds.next()??..bounds.next()??)
    };
    let heap_start = find("[heap]").map(|heap| heap.start).or(Some(heap_end()).filter(|&end| end > 0));
    let heap_start = heap_start.unwrap_or(usize::MAX);
    let (mut fixed, stack) = (static_data(), find("[stack]").unwrap_or_default());
    let ends = fixed.iter().map(|range| range.end).chain([heap_start.saturating_add(LASTING_HEAP)]);
    let between = ends.filter(|&end| end <= stack.start).max().unwrap_or(0)..stack.start;
    fixed.push(stack);
    Layout { heap_start, fixed, between }
});

/// The part of the main heap, the main stack or the program's static data that holds `address`. No device ever gets it.
#[inline(always)]
pub fn host_range(address: usize) -> Option<Range<usize>> {
    if LAYOUT.between.contains(&address) { None } else { look_for_range(address) }
}

#[inline(never)]
fn look_for_range(address: usize) -> Option<Range<usize>> {
    let Layout { heap_start, fixed, .. } = &*LAYOUT;
    if address.wrapping_sub(*heap_start) < LASTING_HEAP && address < heap_end() {
        return Some(*heap_start..heap_end().min(heap_start + LASTING_HEAP));
    }
    fixed.iter().find(|range| range.contains(&address)).cloned()
}

/// Whether `address` is now in the main heap, or in the used part of this thread's stack.
pub(crate) fn surely_holds(address: u64) -> bool {
    thread_local!(static STACK: Range<usize> = stack().unwrap_or_default());

    let address = address as usize;
    let frame = (&raw const address).addr();
    (address.wrapping_sub(LAYOUT.heap_start) < LONGEST_HEAP && address < heap_end())
        // A fibre runs on a stack of its own, and anything may lie between that and the thread's.
        || STACK.with(|stack| stack.contains(&frame) && (frame..stack.end).contains(&address))
}

fn heap_end() -> usize {
    // SAFETY: an increment of zero only reads the C library's note of the break. A failure gives -1, and so no heap.
    (unsafe { libc::sbrk(0) } as isize).max(0) as usize
}

/// The program's own segments. A library's may be unloaded, and their addresses given to a device.
fn static_data() -> Vec<Range<usize>> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object that has so many headers, and `found` is the vector below.
        unsafe {
            let headers = slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
                let start = (*object).dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            });
            (*found.cast::<Vec<Range<usize>>>()).extend(segments);
        }
        // The program comes first.
        1
    }
    let mut found = Vec::<Range<usize>>::new();
    // SAFETY: the callback gets the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    found
}

fn stack() -> Option<Range<usize>> {
    let (mut attributes, mut lowest, mut length) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once the first call has filled them.
    unsafe {
        (libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0).then_some(())?;
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut lowest, &mut length);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    let top = lowest.addr() + length;
    Some(top - length.min(DEEPEST_STACK)..top)
}
