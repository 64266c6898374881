//! Laneway's memory engine for short copies to and from CUDA memory, which the CPU makes through GDRCopy's mappings.
//!
//! It neither recognises nor allocates device memory, so it works beside `cuda_copy`.

mod library;
mod pages;

use laneway_cuda::{CUDA, Cuda};
use laneway_gpu::Driver;
use laneway_plugin_api::{
    Armed, Capability, Class, Code, Device, Domain, Events, MemoryEngine, Operation, Piece, Port, Posted, Result,
    Token, Values, export_plugin,
};

use crate::library::{Direction, Library};
use crate::pages::Pages;

export_plugin!(memory_engine "gdr_copy": Gdr);

/// Managed and pooled memory cannot be pinned.
const PINNABLE: Class = CUDA.on(Class::ANY_DEVICE).with(Class::EXPORTABLE);
/// The CPU makes a whole copy within the call, so none may be long.
const LONGEST: u64 = 256 << 10;
/// Writes are posted to the bus and combined. Each read waits for the GPU's answer.
const WRITE: Capability =
    Capability { destination: PINNABLE, max_size: LONGEST, ..Capability::new(Operation::COPY, 0.0, 100.0, 8.0) };
const READ: Capability =
    Capability { source: PINNABLE, max_size: LONGEST, ..Capability::new(Operation::COPY, 0.0, 1000.0, 0.5) };

/// All GPUs of this process as one device.
struct Gdr(Driver, &'static Library);

impl Domain for Gdr {
    type Port = Pages;

    fn discover(_: &Values) -> Result<Vec<Device<Gdr>>> {
        let library = Library::load()?;
        Ok(vec![Device::usable("gpus", Gdr(Driver::discover::<Cuda>()?, library), vec![WRITE, READ])])
    }

    fn open_port(&self) -> Result<Pages> {
        Ok(Pages::new(self.0, self.1))
    }
}

impl Port for Pages {
    fn poll(&mut self, _: &mut Events<'_>, thorough: bool) {
        if thorough {
            self.recheck();
        }
    }

    fn arm(&mut self) -> Armed {
        Armed::Asleep(self.next_check())
    }
}

impl MemoryEngine for Pages {
    unsafe fn copy(&mut self, pieces: &[Piece], source: &Class, destination: &Class, _: Token) -> Result<Posted> {
        let direction = if source.is_host() && PINNABLE.admits(destination) {
            Direction::ToDevice
        } else if PINNABLE.admits(source) && destination.is_host() {
            Direction::ToHost
        } else {
            return Err(Code::RefusedClasses.because(format!("gdr_copy does not copy from {source} to {destination}")));
        };
        for piece in pieces {
            let (host, device) = match direction {
                Direction::ToDevice => (piece.source, piece.destination),
                Direction::ToHost => (piece.destination, piece.source),
            };
            // SAFETY: the caller vouches for the memory and its classes.
            unsafe { self.transfer(direction, host, device, piece.length) }?;
        }
        Ok(Posted::Done)
    }
}
