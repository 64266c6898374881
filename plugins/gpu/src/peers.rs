//! What lies between two GPUs.

use laneway_plugin_api::Piece;

use crate::api::{CONTEXT, PEER_ACCESS_ALREADY_ENABLED};
use crate::{Allocation, Driver, Gpu, Path, Sharing};

impl Driver {
    /// The ordinal of the GPU that has this [id](Gpu::id), if the process sees it.
    pub fn ordinal_of(self, id: u32) -> Option<u32> {
        (0..self.gpu_count()).find(|&ordinal| self.facts(ordinal).is_ok_and(|it| it.id == id))
    }

    /// A GPU that the program uses: the one with the `preferred` id, or the thread's, or any.
    pub fn active_gpu(self, preferred: Option<u32>) -> Option<&'static Gpu> {
        let favourites = preferred.and_then(|id| self.ordinal_of(id)).into_iter().chain(self.current_gpu());
        self.gpu(favourites.chain(0..self.gpu_count()).find(|&ordinal| self.is_active(ordinal))?).ok()
    }

    /// Whether it is known that only PCIe joins `gpu` and the GPU with the id `other`. Reads across that are far
    /// slower than writes.
    pub fn is_pcie_only(self, gpu: &Gpu, other: u32) -> bool {
        self.ordinal_of(other).is_some_and(|other| self.vendor().is_pcie_only([gpu.ordinal(), other]))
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
            // Access is between contexts, and covers only plain memory. HIP names no context, as a GPU has one.
            let Ok(other) = self.gpu(found.gpu) else { return false };
            let [context] = self.attributes(address, [CONTEXT]).unwrap_or_default();
            if enabled != Some(found.gpu) {
                enabled = gpu.enable_access_to(other).then_some(found.gpu);
            }
            enabled.is_some()
                && found.sharing == Sharing::Plain
                && [0, other.context().0 as u64].contains(&context)
                && found.holds(address, length)
        };
        let is_reached = |it: &Piece| reaches(0, it.source, it.length) && reaches(1, it.destination, it.length);
        if pieces.iter().filter(|it| it.length > 0).all(is_reached) { Path::Mapped } else { Path::Unmapped }
    }
}

impl Gpu {
    /// It asks each time, since the program may have disabled the access.
    fn enable_access_to(&self, other: &Gpu) -> bool {
        let enable = || {
            let mut is_possible = 0;
            // SAFETY: the call writes only the answer.
            unsafe { self.api().can_access_peer(&mut is_possible, self.ordinal(), other.ordinal()) }.check()?;
            let reply = (is_possible != 0).then(|| self.driver().vendor().enable_access(other));
            Ok(reply.is_some_and(|it| it.check().is_ok() || it.status == PEER_ACCESS_ALREADY_ENABLED))
        };
        self.enter(enable) == Ok(true)
    }
}
