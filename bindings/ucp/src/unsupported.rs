//! Functions that only say that they are not supported.
//!
//! They are exported all the same. A client that bundles its own UCX would otherwise call that with Laneway's handles.

use crate::abi::*;
use crate::status::unsupported;

macro_rules! refuse {
    ($($name:ident -> $type:ty = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            unsupported(stringify!($name));
            $value
        }
    )*};
}

refuse! {
    ucp_device_counter_init -> Status = UCS_ERR_UNSUPPORTED;
    ucp_device_counter_read -> u64 = 0;
    ucp_device_get_mem_list_length -> u32 = 0;
    ucp_device_local_mem_list_create -> Status = UCS_ERR_UNSUPPORTED;
    ucp_device_mem_list_release -> () = ();
    ucp_device_remote_mem_list_create -> Status = UCS_ERR_UNSUPPORTED;
    ucp_request_alloc -> Opaque = std::ptr::null_mut();
}
