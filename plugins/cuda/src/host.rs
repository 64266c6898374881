//! Addresses that are host memory for good, which spares a question to the driver.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::LazyLock;
use std::{fs, ptr, slice};

/// The main thread's stack has no fixed end, but the kernel keeps other mappings at least twice this far from its top.
const DEEPEST_STACK: usize = 64 << 20;

/// Whether `address` is in the main heap, the program's static data, or the used part of this thread's stack.
pub(crate) fn surely_holds(address: u64) -> bool {
    static HEAP_START: LazyLock<usize> = LazyLock::new(heap_start);
    static STATIC_DATA: LazyLock<Vec<Range<usize>>> = LazyLock::new(static_data);
    thread_local!(static STACK: Range<usize> = stack().unwrap_or_default());

    let address = address as usize;
    let frame = (&raw const address).addr();
    (*HEAP_START..heap_end()).contains(&address)
        // A fibre runs on a stack of its own, and anything may lie between that and the thread's.
        || STACK.with(|stack| stack.contains(&frame) && (frame..stack.end).contains(&address))
        || STATIC_DATA.iter().any(|segment| segment.contains(&address))
}

fn heap_end() -> usize {
    // SAFETY: an increment of zero only reads the C library's note of the break. A failure gives -1, and so no heap.
    (unsafe { libc::sbrk(0) } as isize).max(0) as usize
}

fn heap_start() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let first = maps.lines().find(|line| line.split_whitespace().nth(5) == Some("[heap]"));
    let start = first.and_then(|line| usize::from_str_radix(line.split('-').next()?, 16).ok());
    start.or(Some(heap_end()).filter(|&end| end > 0)).unwrap_or(usize::MAX)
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
