//! Memory of any class. What the CPU cannot allocate or touch, a memory engine does: the subject, or one that helps.

use std::os::fd::{FromRawFd, OwnedFd};

use laneway_plugin_api::{Capability, Class, Operation, Pointer, Registration};

use super::{Memory, NEAR, Rig};
use crate::Verdict;
use crate::report::Check;

/// The rights with which the rig registers the local memory of an operation.
const LOCAL: u32 = Registration::READ | Registration::WRITE;

impl Rig {
    /// Memory that `class` admits, registered on `side` if `claim` asks for that or if it has rights in `access`.
    pub(crate) fn provide(
        &mut self,
        side: usize,
        claim: &Capability,
        class: Class,
        length: usize,
        access: Option<u32>,
    ) -> Check<Memory> {
        let access = access.or((claim.flags & Capability::REGISTERED != 0).then_some(LOCAL));
        let (memory, about) = self.described(claim, class, length, access.is_some() && self.is_transport)?;
        // SAFETY: the caller of a query owns the descriptor that it returns.
        let _dmabuf = (about.dmabuf >= 0).then(|| unsafe { OwnedFd::from_raw_fd(about.dmabuf) });
        access.map_or(Ok(memory), |access| self.register_as(side, memory, &about, access))
    }

    /// Memory that `class` admits, and what its engine says of it. The caller closes the dma-buf, if it asks for one.
    pub(crate) fn described(
        &mut self,
        claim: &Capability,
        class: Class,
        length: usize,
        dmabuf: bool,
    ) -> Check<(Memory, Pointer)> {
        if class.admits(&Class::HOST) {
            let memory = self.buffer(NEAR, &Capability { flags: 0, ..*claim }, length)?;
            return Ok((memory, Pointer::of(memory.class, memory.span)));
        }
        self.by_any_engine(|engine| engine.allocate_admitted(class, length, dmabuf))?
            .ok_or_else(|| Verdict::Untried(format!("no memory engine here allocates {class} memory")))
    }

    /// Writes all of the memory.
    pub(crate) fn store(&mut self, memory: &Memory, bytes: &[u8]) -> Check {
        if memory.class.is_host() {
            memory.write(bytes);
            return Ok(());
        }
        let stored = self.by_any_engine(|engine| engine.exchange(memory, Some(bytes)))?;
        stored
            .map(drop)
            .ok_or_else(|| Verdict::Untried(format!("no memory engine here writes {} memory", memory.class)))
    }

    /// Reads all of the memory.
    pub(crate) fn load(&mut self, memory: &Memory) -> Check<Vec<u8>> {
        if memory.class.is_host() {
            return Ok(memory.read());
        }
        let loaded = self.by_any_engine(|engine| engine.exchange(memory, None))?;
        loaded.ok_or_else(|| Verdict::Untried(format!("no memory engine here reads {} memory", memory.class)))
    }

    /// The first answer of the subject, if it is an engine, or else of a helper. A helper's failure is no verdict.
    fn by_any_engine<T>(&mut self, mut ask: impl FnMut(&mut Rig) -> Check<Option<T>>) -> Check<Option<T>> {
        if !self.is_transport
            && let Some(answer) = ask(self)?
        {
            return Ok(Some(answer));
        }
        let open = || self.subject.engines().iter().filter_map(|engine| Rig::open(engine).ok()).collect();
        Ok(self.engines.get_or_insert_with(open).iter_mut().find_map(|engine| ask(engine).ok().flatten()))
    }

    fn allocate_admitted(&mut self, class: Class, length: usize, dmabuf: bool) -> Check<Option<(Memory, Pointer)>> {
        for staging in self.device.staging.clone().into_iter().filter(|staging| staging.kind == class.kind) {
            let device = [staging.device, class.device].into_iter().find(|&device| device != Class::ANY_DEVICE);
            let memory = self.allocate(NEAR, staging.on(device.unwrap_or(0)), length)?.part(0, length);
            let (domain, address) = (&self.sides[NEAR].domain, memory.span.address as u64);
            let describe = |dmabuf| domain.query(address, dmabuf).filter(|_| !class.is_host());
            let about = describe(false).unwrap_or(Pointer::of(memory.class, memory.span));
            if class.admits(&about.class) {
                return Ok(Some((Memory { class: about.class, ..memory }, describe(dmabuf).unwrap_or(about))));
            }
        }
        Ok(None)
    }

    /// Copies `bytes` to device memory, or else reads it, if this engine can. Returns what the host's buffer holds.
    fn exchange(&mut self, memory: &Memory, bytes: Option<&[u8]>) -> Check<Option<Vec<u8>>> {
        let length = memory.span.length;
        let ends =
            |it: &Capability| if bytes.is_some() { (it.source, it.destination) } else { (it.destination, it.source) };
        let serves = |claim: &&Capability| {
            let (host, device) = ends(claim);
            let has_host = host.admits(&Class::HOST) || self.device.staging.iter().any(|class| host.admits(class));
            let fits = claim.operation == Operation::COPY && claim.min_size <= length as u64;
            fits && host.is_host() && has_host && device.admits(&memory.class)
        };
        let Some(&claim) = self.device.capabilities.iter().find(serves) else { return Ok(None) };
        let claim = Capability { max_list: 1, ..claim };
        let host = self.provide(NEAR, &claim, ends(&claim).0, length, None)?;
        host.write(bytes.unwrap_or_default());
        let is_registered = claim.flags & Capability::REGISTERED != 0;
        let device = if is_registered { self.register(NEAR, *memory, LOCAL)? } else { *memory };
        let step = claim.max_size.min(length as u64) as usize;
        for at in (0..length).step_by(step) {
            let size = (length - at).clamp(claim.min_size as usize, step);
            let [host, device] = [host, device].map(|whole| whole.part(at.min(length - size), size));
            let (from, to) = if bytes.is_some() { (host, device) } else { (device, host) };
            self.copy(&claim, &from, &to).and_then(|copying| self.succeed(copying))?;
        }
        Ok(Some(host.read()))
    }
}
