//! What lies between two GPUs.

use cudarc::driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED as NATIVE_ATOMICS;
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
use cudarc::driver::sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as ALREADY_ENABLED;
use laneway_plugin_api::Piece;

use crate::api::{self, SUCCESS, Status};
use crate::driver::call;
use crate::gpu::id_of;
use crate::{Allocation, Driver, Gpu, Path, Sharing};

impl Driver {
    /// The ordinal of the GPU that has this [id](Gpu::id), if the process sees it.
    pub fn ordinal_of(self, id: u32) -> Option<u32> {
        (0..self.gpu_count()).find(|&device| id_of(device) == Ok(id)).map(|device| device as u32)
    }

    /// A GPU on which the program has its primary context: the one with the `preferred` id, or the thread's, or any.
    pub fn active_gpu(self, preferred: Option<u32>) -> Option<&'static Gpu> {
        let favourites = preferred.and_then(|id| self.ordinal_of(id)).into_iter().chain(self.current_gpu());
        let is_active = |&ordinal: &u32| matches!(self.primary_context(ordinal as i32), Ok((_, true)));
        self.gpu(favourites.chain(0..self.gpu_count() as u32).find(is_active)?).ok()
    }

    /// Whether it is known that only PCIe joins `gpu` and the GPU with the id `other`. Reads across that are far
    /// slower than writes. NVLink shows by its atomics.
    pub fn lacks_nvlink(self, gpu: &Gpu, other: u32) -> bool {
        let (Some(other), mut has_atomics) = (self.ordinal_of(other), 1) else { return false };
        // SAFETY: the call writes only the value.
        unsafe { api::cuDeviceGetP2PAttribute(&mut has_atomics, NATIVE_ATOMICS, gpu.ordinal() as i32, other as i32) };
        has_atomics == 0
    }

    /// The path of copies between `gpu` and other memory of this process. It gives `gpu` access to the other GPUs
    /// among that, without which the driver would copy by way of the host.
    pub fn path_to_peers(self, gpu: &Gpu, pieces: &[Piece]) -> Path {
        let (mut last, mut enabled) = ([None::<Allocation>; 2], None);
        let mut reaches = |side: usize, address, length| {
            if last[side].is_some_and(|known| known.holds(address, length)) {
                return true;
            }
            let Some(found) = self.find(address) else { return false };
            last[side] = Some(found);
            if found.gpu == gpu.ordinal() {
                return true;
            }
            // Access is between contexts, and covers only what `cudaMalloc` gives.
            let Ok(other) = self.gpu(found.gpu) else { return false };
            let [context] = self.attributes(address, [CU_POINTER_ATTRIBUTE_CONTEXT]).unwrap_or_default();
            if enabled != Some(found.gpu) {
                enabled = gpu.enable_access_to(other).then_some(found.gpu);
            }
            enabled.is_some()
                && found.sharing == Sharing::Plain
                && context == other.context().addr() as u64
                && found.holds(address, length)
        };
        let is_reached = |it: &Piece| reaches(0, it.source, it.length) && reaches(1, it.destination, it.length);
        if pieces.iter().filter(|it| it.length > 0).all(is_reached) { Path::Mapped } else { Path::Unmapped }
    }
}

impl Gpu {
    /// It asks each time, since the program may have disabled the access.
    fn enable_access_to(&self, other: &Gpu) -> bool {
        let mut is_possible = 0;
        // SAFETY: the first call writes only the answer, and both contexts are retained for good.
        let enable = || unsafe {
            call!(cuDeviceCanAccessPeer(&mut is_possible, self.ordinal() as i32, other.ordinal() as i32))?;
            Ok(is_possible != 0
                && [SUCCESS, ALREADY_ENABLED as Status].contains(&api::cuCtxEnablePeerAccess(other.context(), 0)))
        };
        self.enter(enable) == Ok(true)
    }
}
