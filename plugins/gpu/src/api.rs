//! The functions and numbers that CUDA and HIP have in common, under names that are neither's.

#![allow(missing_docs, reason = "they stand for the vendors' own, which those document")]

use std::ffi::{c_char, c_void};

use crate::{Context, Opaque};

/// A stream, an event, a module, a kernel or a pool.
pub type Object = *mut c_void;

pub const OUT_OF_MEMORY: u32 = 2;
pub const INVALID_DEVICE: u32 = 101;
pub const PEER_ACCESS_UNSUPPORTED: u32 = 217;
pub const NOT_READY: u32 = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
pub const TOO_MANY_PEERS: u32 = 711;
/// Also the answer of a function that the library lacks.
pub const NOT_SUPPORTED: u32 = 801;

/// Attributes of a pointer. A runtime that lacks one leaves its place as it was.
pub const CONTEXT: u32 = 1;
pub const MEMORY_TYPE: u32 = 2;
pub const BUFFER_ID: u32 = 7;
pub const IS_MANAGED: u32 = 8;
pub const DEVICE_ORDINAL: u32 = 9;
pub const ALLOWED_HANDLE_TYPES: u32 = 14;
pub const POOL: u32 = 17;

/// Values of [`MEMORY_TYPE`].
pub const HOST_MEMORY: u64 = 1;
pub const DEVICE_MEMORY: u64 = 2;

/// Bits of [`ALLOWED_HANDLE_TYPES`].
pub const BY_DESCRIPTOR: u32 = 1;
pub const BY_FABRIC: u32 = 8;

pub const NON_BLOCKING_STREAM: u32 = 1;
pub const UNTIMED_EVENT: u32 = 2;
pub const NO_CAPTURE: u32 = 0;
pub const RELAXED_CAPTURE: u32 = 2;
/// Pinned memory that every GPU's copies and kernels reach.
pub const PORTABLE_AND_MAPPED: u32 = 1 | 2;
pub const LAZY_PEER_ACCESS: u32 = 1;
pub const UNTIL_EQUAL: u32 = 1;
pub const ON_DEVICE: u32 = 1;
pub const READ_AND_WRITE: u32 = 3;

#[repr(C)]
pub struct IpcHandle(pub Opaque);

crate::functions! {
    /// Every vendor has the first group. `record_context` spares a thread, and `wait_for_value` is for streams that
    /// work on a full GPU. The last two groups are for a vendor that describes memory as virtual or pooled.
    pub struct Api {
        allocate(address: *mut u64, length: usize);
        can_access_peer(can: *mut i32, device: u32, peer: u32);
        capture_status(stream: Object, status: *mut u32);
        close_handle(address: u64);
        context_state(device: u32, flags: *mut u32, is_active: *mut i32);
        count_devices(count: *mut u32);
        create_event(event: *mut Object, flags: u32);
        create_stream(stream: *mut Object, flags: u32, priority: i32);
        current_device(device: *mut u32);
        destroy_event(event: Object);
        destroy_stream(stream: Object);
        device_address(on_device: *mut u64, address: *mut c_void, flags: u32);
        exchange_capture_mode(mode: *mut u32);
        find_global(address: *mut u64, length: *mut usize, module: Object, name: *const c_char);
        find_kernel(kernel: *mut Object, module: Object, name: *const c_char);
        free(address: u64);
        launch(
            kernel: Object, columns: u32, rows: u32, layers: u32, width: u32, height: u32, depth: u32, shared: u32,
            stream: Object, parameters: *mut *mut c_void, extra: *mut *mut c_void,
        );
        load_module(module: *mut Object, image: *const c_void);
        make_handle(handle: *mut IpcHandle, address: u64);
        open_handle(address: *mut u64, handle: IpcHandle, flags: u32);
        pci_address(text: *mut c_char, room: i32, device: u32);
        pin(address: *mut c_void, length: usize, flags: u32);
        pointer_attributes(count: u32, names: *mut u32, places: *mut *mut c_void, address: u64);
        query_event(event: Object);
        query_stream(stream: Object);
        record_event(event: Object, stream: Object);
        store_value(stream: Object, address: u64, value: u32, flags: u32);
        unpin(address: *mut c_void);
        uuid(uuid: *mut [u8; 16], device: u32);
        wait_for_context();
        wait_for_event(stream: Object, event: Object, flags: u32);
        wait_for_stream(stream: Object);

        record_context(context: Context, event: Object);
        wait_for_value(stream: Object, address: u64, value: u32, flags: u32);

        export_chunk(handle: *mut c_void, chunk: u64, kind: u32, flags: u64);
        free_range(address: u64, length: usize);
        import_chunk(chunk: *mut u64, handle: *mut c_void, kind: u32);
        map_chunk(address: u64, length: usize, offset: usize, chunk: u64, flags: u64);
        release_chunk(chunk: u64);
        reserve_range(address: *mut u64, length: usize, alignment: usize, hint: u64, flags: u64);
        retain_chunk(chunk: *mut u64, address: u64);
        set_range_access(address: u64, length: usize, access: *const [u32; 3], count: usize);
        unmap_range(address: u64, length: usize);

        destroy_pool(pool: Object);
        export_pool(handle: *mut c_void, pool: Object, kind: u32, flags: u64);
        export_pooled(data: *mut Opaque, address: u64);
        import_pool(pool: *mut Object, handle: *mut c_void, kind: u32, flags: u64);
        import_pooled(address: *mut u64, pool: Object, data: *mut Opaque);
        set_pool_access(pool: Object, access: *const [u32; 3], count: usize);
    }
}
