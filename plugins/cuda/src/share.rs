//! Mapping one process's device memory into another, and opening it to adapters.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{mem, ptr};

use cudarc::driver::sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD as DMA_BUF;
use cudarc::driver::sys::{
    CUipcMem_flags, CUipcMemHandle, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemLocationType,
};
use laneway_plugin_api::{Code, Result};

use crate::driver::call;
use crate::{Allocation, Gpu, Sharing};

const BY_DESCRIPTOR: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// What another process needs to map an allocation.
#[derive(Debug)]
pub enum Handle {
    /// For [`Sharing::Plain`].
    Plain([u8; 64]),
    /// For [`Sharing::Virtual`].
    Virtual(OwnedFd),
}

impl Gpu {
    /// A dma-buf of a live allocation's pages and its offset in that, unless the driver or the GPU has none.
    pub fn dmabuf(&self, allocation: &Allocation) -> Result<(OwnedFd, u64)> {
        // SAFETY: the call has no conditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let offset = allocation.base % page;
        let (first, length) = (allocation.base - offset, (offset + allocation.length).next_multiple_of(page) as usize);
        let mut descriptor = -1;
        // SAFETY: the call writes only the descriptor, which is new.
        self.enter(|| unsafe {
            call!(cuMemGetHandleForAddressRange((&raw mut descriptor).cast(), first, length, DMA_BUF, 0))?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        })
    }

    /// Makes a handle for a live allocation on this GPU.
    pub fn export(&self, allocation: &Allocation) -> Result<Handle> {
        self.enter(|| match allocation.sharing {
            Sharing::Private => Err(Code::RefusedBuffer.because("no other process can map this memory")),
            // SAFETY: the call writes only the handle, which is 64 plain bytes.
            Sharing::Plain => unsafe {
                let mut handle = [0; 64];
                call!(cuIpcGetMemHandle(handle.as_mut_ptr().cast(), allocation.base)).map(|()| Handle::Plain(handle))
            },
            // SAFETY: each call writes only its first argument, and the descriptor is new.
            Sharing::Virtual => unsafe {
                let (mut memory, mut descriptor) = (0, -1);
                call!(cuMemRetainAllocationHandle(&mut memory, ptr::without_provenance_mut(allocation.base as usize)))?;
                let made = call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), memory, BY_DESCRIPTOR, 0));
                let handle = made.map(|()| Handle::Virtual(OwnedFd::from_raw_fd(descriptor)));
                call!(cuMemRelease(memory)).and(handle)
            },
        })
    }
}

/// Another process's allocation, which one GPU's copies and kernels can reach. It keeps the memory from being freed.
#[derive(Debug)]
pub struct Import {
    gpu: &'static Gpu,
    address: u64,
    /// The length of the address range, if this side had to reserve it.
    reserved: Option<usize>,
}

impl Import {
    /// Maps an allocation of `length` bytes. It fails with [`Code::RefusedClasses`] if the GPUs have no peer access.
    pub fn open(gpu: &'static Gpu, handle: &Handle, length: u64) -> Result<Import> {
        let (mut address, length) = (0, length as usize);
        gpu.enter(|| match handle {
            // SAFETY: any 64 bytes are a handle, which the driver checks. The call writes only the address.
            Handle::Plain(bytes) => unsafe {
                let handle = mem::transmute::<[u8; 64], CUipcMemHandle>(*bytes);
                let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
                call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags))?;
                Ok(Import { gpu, address, reserved: None })
            },
            // SAFETY: the call writes only the address.
            Handle::Virtual(descriptor) => unsafe {
                call!(cuMemAddressReserve(&mut address, length, 0, 0, 0))?;
                let import = Import { gpu, address, reserved: Some(length) };
                import.fill(descriptor, length).map(|()| import)
            },
        })
    }

    fn fill(&self, descriptor: &OwnedFd, length: usize) -> Result<()> {
        let (mut memory, descriptor) = (0, ptr::without_provenance_mut(descriptor.as_raw_fd() as usize));
        let (on_device, rights) =
            (CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        // The fields' names vary with the CUDA version that `cudarc` is built for, but not their layout.
        let access = [on_device as u32, self.gpu.ordinal(), rights as u32];
        // SAFETY: the range is this import's own, and the driver checks the descriptor.
        unsafe {
            call!(cuMemImportFromShareableHandle(&mut memory, descriptor, BY_DESCRIPTOR))?;
            call!(cuMemMap(self.address, length, 0, memory, 0)).and(call!(cuMemRelease(memory)))?;
            call!(cuMemSetAccess(self.address, length, access.as_ptr().cast::<CUmemAccessDesc>(), 1))
        }
    }

    /// The GPU that it is mapped for.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Its first byte in this process.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: the mapping is this import's own, and whoever copies with it holds the import.
        self.gpu.release(|| unsafe {
            match self.reserved {
                None => call!(cuIpcCloseMemHandle(self.address)),
                Some(length) => {
                    call!(cuMemUnmap(self.address, length)).and(call!(cuMemAddressFree(self.address, length)))
                }
            }
        });
    }
}
