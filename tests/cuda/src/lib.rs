//! A stand-in for `libcuda.so.1`, `libgdrapi.so.2` and `libamdhip64.so.6`, so that the GPU plugins are tested where
//! there is no GPU.
//!
//! It is stricter than the driver where that finds bugs. The CPU faults if it touches a device address. A stream's
//! work runs late, on a thread of its own. A kernel that touches unpinned host memory or another GPU's memory kills
//! its context. Device memory is a memfd, which other processes can map as IPC allows.
//!
//! Like the driver, it lets plain copies return early, starts no kernel on a full GPU, copies within a GPU by a kernel,
//! and waits for running kernels to load a module or change a context's flags.
//!
//! The machine is a DGX-1, unless `LANEWAY_TEST_PEERS` gives the rows of another peer-access matrix, such as
//! `110,110,001`, where `p` stands for access over PCIe alone. `CUDA_VISIBLE_DEVICES` chooses GPUs by index or UUID.
//! Tests steer it through [`control`].

#![allow(non_snake_case, reason = "the functions have the driver's names")]

/// Defines driver functions. Each is counted, may be made to fail, and needs `cuInit` first.
macro_rules! functions {
    ($(fn $name:ident($driver:pat $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::state::call(stringify!($name), |$driver| {
                $body
                Ok(())
            })
        }
    )*};
}

pub mod arithmetic;
mod capture;
mod contexts;
pub mod control;
mod gdr;
mod hip;
mod kernels;
mod machine;
mod memory;
mod plain_copies;
mod pools;
mod sharing;
mod state;
mod streams;
