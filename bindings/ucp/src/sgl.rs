//! Puts and gets with the scatter-gather datatype: lists of pieces, each with its own key.

use crate::abi::*;
use crate::call::Call;
use crate::endpoint::Endpoint;
use crate::memory::{Mapped, RemoteKey};
use crate::status::{Failure, Result, StatusPointer, given, invalid, unsupported};

/// One of the client's arrays.
///
/// # Safety
/// `first` must be absent or null, or lead `count` entries for `'a`.
unsafe fn array<'a, T>(first: Option<Opaque>, count: usize) -> Option<&'a [T]> {
    let first = first.filter(|first| !first.is_null() && count <= isize::MAX as usize / size_of::<T>())?;
    // SAFETY: the caller vouches for the entries.
    Some(unsafe { std::slice::from_raw_parts(first.cast(), count) })
}

/// Posts each piece as an access of its own, which the core joins into lists again.
///
/// # Safety
/// `local` and the call's remote descriptor must describe `count` elements, whose arrays are valid during the call.
#[inline(never)]
pub unsafe fn post(
    endpoint: &Endpoint,
    call: Call,
    (local, count): (Memory, usize),
    params: Masked<Params>,
    is_put: bool,
) -> Result<StatusPointer> {
    if params.remote_datatype().get() != Some(UCP_DATATYPE_SGL) {
        return Err(unsupported("a remote datatype other than the scatter-gather list"));
    }
    if call.datatype() != UCP_DATATYPE_SGL {
        return Err(invalid("a scatter-gather list on one side of a put or a get needs one on the other"));
    }
    if call.is_forced() {
        return Err(Failure(UCS_ERR_NO_RESOURCE));
    }
    if params.remote_count().get() != Some(count) {
        return Err(invalid("the two scatter-gather lists must have as many elements"));
    }
    // SAFETY: the caller vouches for the descriptors, and they for their arrays.
    let (buffers, lengths, handles, repeats, strides, addresses, their_lengths, keys) = unsafe {
        let local = Masked::<LocalSgl>::new(local.0.cast());
        let remote = Masked::<RemoteSgl>::new(params.remote().get().unwrap_or_default().cast());
        (
            given(array::<Memory>(local.buffers().get(), count), "list of buffers")?,
            given(array::<usize>(local.lengths().get(), count), "list of lengths")?,
            array::<Option<&Mapped>>(local.memhs().get(), count),
            array::<usize>(local.counts().get(), count),
            array::<usize>(local.strides().get(), count),
            given(array::<u64>(remote.remote_addrs().get(), count), "list of remote addresses")?,
            array::<usize>(remote.lengths().get(), count),
            given(array::<Option<&RemoteKey>>(remote.rkeys().get(), count), "list of remote keys")?,
        )
    };
    let mut accesses = Vec::with_capacity(count);
    for at in 0..count {
        let (length, blocks) = (lengths[at], repeats.map_or(1, |repeats| repeats[at]));
        let whole = length.checked_mul(blocks).ok_or_else(|| invalid(format_args!("element {at} is too long")))?;
        if their_lengths.is_some_and(|theirs| theirs[at] != whole) {
            return Err(invalid(format_args!("element {at} has another length on the remote side")));
        }
        if whole == 0 {
            continue;
        }
        let key = keys[at].ok_or_else(|| invalid(format_args!("element {at} has no remote key")))?;
        let offset = key.offset_of(addresses[at]);
        if offset.checked_add(whole as u64).is_none_or(|end| end > key.region.length()) {
            return Err(invalid(format_args!("element {at} lies outside its remote region")));
        }
        for block in 0..blocks {
            let memory = Memory(buffers[at].0.wrapping_add(block.wrapping_mul(strides.map_or(0, |it| it[at]))));
            let data = call.run(memory, length, handles.and_then(|handles| handles[at]))?;
            accesses.push((&key.region, offset + (block * length) as u64, data));
        }
    }
    let inner = endpoint.for_remote_access();
    Ok(call.conclude_all(accesses.into_iter().map(|(region, offset, data)| {
        if is_put { inner.put(region, offset, data) } else { inner.get(region, offset, data) }
    })))
}
