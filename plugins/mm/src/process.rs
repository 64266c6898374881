//! Copies to and from another process's address space.

use std::ops::Range;
use std::ptr;
use std::time::Duration;

use laneway_local::system::last_errno;
use laneway_plugin_api::Span;
use rustix::io::Errno;

/// How long a proven pid is trusted: far less than the kernel takes to come round to the same number.
pub const PROOF_LASTS: Duration = Duration::from_millis(10);

/// Why a copy stopped.
#[derive(Clone, Copy)]
pub enum Fault {
    /// This memory cannot be reached.
    Buffer,
    /// No memory of the peer can.
    Forbidden(Errno),
    /// The peer seems to be exiting, which its link will report.
    Vanished,
}

pub fn read(pid: libc::pid_t, address: u64, into: &mut [u64]) -> Result<(), Fault> {
    let local = Span { address: into.as_mut_ptr().cast(), length: size_of_val(into) };
    let remote = Span { address: ptr::without_provenance_mut(address as usize), ..local };
    // SAFETY: the local span is `into`, for which any bytes are valid.
    unsafe { copy(pid, false, &mut [local], &mut [remote]) }.map_err(|(_, fault)| fault)
}

/// Copies between two lists of one length. A failure gives the bytes that were copied before it.
///
/// # Safety
/// To push, the remote spans must be this plugin's to write. To pull, the local ones must be.
pub unsafe fn copy(
    pid: libc::pid_t,
    is_push: bool,
    mut local: &mut [Span],
    mut remote: &mut [Span],
) -> Result<(), (usize, Fault)> {
    let call = if is_push { libc::process_vm_writev } else { libc::process_vm_readv };
    let count = |list: &[Span]| list.len().min(libc::UIO_MAXIOV as usize) as libc::c_ulong;
    let mut copied = 0;
    while !local.is_empty() {
        // SAFETY: a span is laid out as an `iovec`, the kernel checks the addresses, and the caller vouches for what is
        // written.
        let moved = unsafe { call(pid, local.as_ptr().cast(), count(local), remote.as_ptr().cast(), count(remote), 0) };
        let moved = match usize::try_from(moved).map_err(|_| last_errno()) {
            Ok(0) | Err(Errno::FAULT | Errno::NOMEM | Errno::INVAL) => return Err((copied, Fault::Buffer)),
            Ok(moved) => moved,
            Err(Errno::INTR) => 0,
            Err(Errno::SRCH) => return Err((copied, Fault::Vanished)),
            Err(errno) => return Err((copied, Fault::Forbidden(errno))),
        };
        (local, remote, copied) = (advance(local, moved), advance(remote, moved), copied + moved);
    }
    Ok(())
}

/// Appends the spans that hold `bytes` of a list, and tells whether they hold all of them.
pub fn select(list: &[Span], bytes: Range<usize>, into: &mut Vec<Span>) -> bool {
    let (mut skip, mut left) = (bytes.start, bytes.len());
    for span in list {
        let length = span.length.saturating_sub(skip).min(left);
        if length > 0 {
            into.push(Span { address: span.address.wrapping_add(skip), length });
        }
        (skip, left) = (skip.saturating_sub(span.length), left - length);
        if left == 0 {
            break;
        }
    }
    left == 0
}

/// Drops the first `bytes` of a list.
fn advance(mut list: &mut [Span], mut bytes: usize) -> &mut [Span] {
    while let Some(first) = list.first_mut() {
        if bytes < first.length {
            *first = Span { address: first.address.wrapping_add(bytes), length: first.length - bytes };
            break;
        }
        bytes -= first.length;
        list = &mut list[1..];
    }
    list
}
