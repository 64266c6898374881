//! Telling the kinds of device memory apart.

use cudarc::driver::sys::CUpointer_attribute::{
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE as IS_PLAIN, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR as CHUNK_START,
    CU_POINTER_ATTRIBUTE_MAPPING_SIZE as CHUNK_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE as RANGE_SIZE,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as RANGE_START,
};
use laneway_gpu::api::{
    ALLOWED_HANDLE_TYPES, BUFFER_ID, BY_DESCRIPTOR, BY_FABRIC, DEVICE_MEMORY, DEVICE_ORDINAL, IS_MANAGED, MEMORY_TYPE,
    POOL,
};
use laneway_gpu::{Allocation, Sharing};

use crate::driver;

pub fn describe(address: u64) -> Option<Allocation> {
    if driver().attributes(address, [MEMORY_TYPE])? != [DEVICE_MEMORY] {
        return None;
    }
    let wanted = [DEVICE_ORDINAL, BUFFER_ID, RANGE_START as u32, RANGE_SIZE as u32, IS_PLAIN as u32];
    let [gpu, id, base, length, is_plain] = driver().attributes(address, wanted)?;
    let whole = Allocation { gpu: gpu as u32, id, base, length, sharing: Sharing::Plain };
    Some(if is_plain != 0 { whole } else { describe_other(address, whole) })
}

/// Describes memory that is not from `cudaMalloc`.
fn describe_other(address: u64, whole: Allocation) -> Allocation {
    let wanted = [ALLOWED_HANDLE_TYPES, POOL, IS_MANAGED, CHUNK_START as u32, CHUNK_SIZE as u32];
    let [handles, pool, is_managed, base, length] = driver().attributes(address, wanted).unwrap_or_default();
    let is_exportable = handles & u64::from(BY_DESCRIPTOR | BY_FABRIC) != 0 && is_managed == 0;
    let shared = |how| if is_exportable { how } else { Sharing::Private };
    if pool != 0 {
        Allocation { sharing: shared(Sharing::Pooled), ..whole }
    } else if is_managed == 0 && address.wrapping_sub(base) < length {
        // A virtual range is the whole reservation, whose chunks come and go singly, and may be on several GPUs.
        Allocation { base, length, sharing: shared(Sharing::Virtual), ..whole }
    } else {
        Allocation { sharing: Sharing::Private, ..whole }
    }
}
