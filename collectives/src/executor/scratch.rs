//! A run's scratch memory, which the next run in its place takes over.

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
}

impl Scratch {
    /// Returns the address of `length` bytes, on `device` or else on the host.
    #[inline]
    pub fn reserve(&mut self, context: &Context, device: Option<Class>, length: usize) -> Result<*mut u8, String> {
        let refused =
            |cause: &dyn std::fmt::Display| format!("cannot allocate {length} bytes of scratch memory: {cause}");
        if let Some(class) = device.filter(|_| length > 0) {
            let region = match self.device.take().filter(|(kept, region)| *kept == class && region.length() >= length) {
                Some((_, region)) => region,
                None => context.allocate_on(class, length, Access::NONE).map_err(|cause| refused(&cause))?,
            };
            return Ok(self.device.insert((class, region)).1.as_ptr());
        }
        let lines = length.div_ceil(size_of::<Line>());
        if self.host.len() < lines {
            self.host = Vec::new();
            self.host.try_reserve_exact(lines).map_err(|cause| refused(&cause))?;
            self.host.resize(lines, Line([0; 64]));
        }
        Ok(self.host.as_mut_ptr().cast())
    }

    /// Frees what the run with this number may not keep.
    #[inline]
    pub fn trim(&mut self, run: usize) {
        let length = size_of_val(&self.host[..]) + self.device.as_ref().map_or(0, |(_, region)| region.length());
        if run >= KEEPERS || length > MOST_KEPT {
            *self = Scratch::default();
        }
    }
}
