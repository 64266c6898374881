//! A whole memory engine for Laneway, on a pretend accelerator.
//!
//! It recognises the device's addresses and copies to and from the host. From that, Laneway plans staged transfers of
//! the device's memory over every transport.
//!
//! ```sh
//! cargo build --release
//! laneway conform target/release/liblaneway_toy.so
//! ```

mod driver;

use std::collections::VecDeque;

use laneway_plugin_api::{
    Armed, Capability, Class, Code, Device, Domain, Events, MemoryEngine, Operation, Piece, Pointer, Port, Posted,
    Result, Span, Token, Values, export_plugin,
};

export_plugin!(memory_engine "toy": Accelerator);

const TOY: Class = Class::named("toy");
const QUEUE_DEPTH: usize = 64;
const COPY: Capability =
    Capability { piece_size: 256 << 10, max_list: 16, ..Capability::new(Operation::COPY, 500.0, 100.0, 10.0) };

/// What all workers share. A real engine would keep its driver's handles here.
struct Accelerator;

impl Domain for Accelerator {
    type Port = Queue;

    fn discover(_: &Values) -> Result<Vec<Device<Accelerator>>> {
        let upload = Capability { source: Class::HOST, destination: TOY, ..COPY };
        let download = Capability { source: TOY, destination: Class::HOST, ..COPY };
        let mut device = Device::usable("toy0", Accelerator, vec![upload, download]);
        device.staging = vec![TOY];
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<Queue> {
        Ok(Queue::default())
    }

    fn query(&self, address: u64, _dmabuf: bool) -> Option<Pointer> {
        let (base, length) = driver::find(address)?;
        Some(Pointer { buffer_id: base, ..Pointer::of(TOY, Span { address: base as *mut u8, length }) })
    }

    fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        if !TOY.admits(class) {
            return Err(Code::Unsupported.because(format!("toy cannot allocate {class} memory")));
        }
        match driver::toy_allocate(length) {
            0 => Err(Code::Exhausted.because(format!("the device has no room for {length} bytes"))),
            address => Ok(Span { address: address as *mut u8, length }),
        }
    }

    unsafe fn free(&self, memory: Span) {
        driver::toy_free(memory.address as u64);
    }
}

/// One worker's copies. A real device would run them meanwhile, and a poll would only look for their ends.
#[derive(Default)]
struct Queue(VecDeque<Job>);

struct Job {
    pieces: Vec<Piece>,
    is_upload: bool,
    token: Token,
}

impl Job {
    fn run(&self) -> Result<u64> {
        let is_copied = self.pieces.iter().all(|&Piece { source, destination, length, .. }| {
            // SAFETY: the host keeps the pieces' memory valid until the completion.
            unsafe {
                if self.is_upload {
                    driver::toy_write(destination, source as *const u8, length as usize)
                } else {
                    driver::toy_read(destination as *mut u8, source, length as usize)
                }
            }
        });
        if is_copied { Ok(0) } else { Err(Code::Invalid.because("a copy reaches beyond the device's allocation")) }
    }
}

impl Port for Queue {
    fn poll(&mut self, events: &mut Events<'_>, _thorough: bool) {
        let due = events.room().min(self.0.len());
        for job in self.0.drain(..due) {
            events.completion(job.token, job.run());
        }
    }

    fn arm(&mut self) -> Armed {
        if self.0.is_empty() { Armed::Asleep(None) } else { Armed::Busy }
    }
}

impl MemoryEngine for Queue {
    unsafe fn copy(&mut self, pieces: &[Piece], source: &Class, _destination: &Class, token: Token) -> Result<Posted> {
        if self.0.len() == QUEUE_DEPTH {
            return Ok(Posted::Busy);
        }
        self.0.push_back(Job { pieces: pieces.to_vec(), is_upload: source.is_host(), token });
        Ok(Posted::Pending)
    }
}
