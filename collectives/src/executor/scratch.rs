//! A run's scratch memory, which the next run in its place takes over.

use std::error::Error;

use laneway::{Access, Class, Context, Region};

/// Only this many runs keep their memory between collectives, and only up to this many bytes each.
const KEEPERS: usize = 4;
const MOST_KEPT: usize = 128 << 20;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is reached by its address")] [u8; 64]);

#[derive(Default)]
pub(super) struct Scratch {
    host: Vec<Line>,
    device: Option<(Class, Region)>,
    /// The bytes in both.
    length: usize,
}

impl Scratch {
    /// Returns the address of `length` bytes, on `device` or else on the host.
    #[inline(always)]
    pub fn reserve(&mut self, context: &Context, device: Option<Class>, length: usize) -> Result<*mut u8, String> {
        if device.is_none() && length <= size_of_val(&self.host[..]) {
            return Ok(self.host.as_mut_ptr().cast());
        }
        self.grow(context, device, length)
    }

    #[inline(never)]
    fn grow(&mut self, context: &Context, device: Option<Class>, length: usize) -> Result<*mut u8, String> {
        let address = self.allocate(context, device, length);
        self.length = size_of_val(&self.host[..]) + self.device.as_ref().map_or(0, |(_, region)| region.length());
        address.map_err(|cause| format!("cannot allocate {length} bytes of scratch memory: {cause}"))
    }

    fn allocate(&mut self, context: &Context, device: Option<Class>, length: usize) -> Result<*mut u8, Box<dyn Error>> {
        let Some(class) = device else {
            let lines = length.div_ceil(size_of::<Line>());
            self.host = Vec::new();
            self.host.try_reserve_exact(lines)?;
            self.host.resize(lines, Line([0; 64]));
            return Ok(self.host.as_mut_ptr().cast());
        };
        let region = match self.device.take().filter(|(kept, region)| *kept == class && region.length() >= length) {
            Some((_, region)) => region,
            None => context.allocate_on(class, length.max(1), Access::NONE)?,
        };
        Ok(self.device.insert((class, region)).1.as_ptr())
    }

    /// Frees what the run with this number may not keep.
    #[inline(always)]
    pub fn trim(&mut self, run: usize) {
        if run >= KEEPERS || self.length > MOST_KEPT {
            self.free();
        }
    }

    #[inline(never)]
    pub fn free(&mut self) {
        *self = Scratch::default();
    }
}
