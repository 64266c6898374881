//! The grants that one context has opened, and letting go of the memory of those that have ended.

use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use laneway_local::{Mark, Pass, Passes};
use laneway_plugin_api::{Code, Key, Result};
use slab::Slab;

use super::{Note, Source};
use crate::remote::{Identity, RECHECK, Remote, lock, this_process};

pub(super) struct Attachment {
    /// Small, and no other attachment has it meanwhile.
    pub number: usize,
    pub pass: Pass,
    /// The id of the memory's GPU.
    pub gpu: u32,
    pub source: Source,
    pub remote: Arc<Remote>,
    /// The memory is this process's own, and needs no mapping.
    pub is_local: bool,
    /// A mapping outlives its owner, so no copy would show this.
    is_orphaned: AtomicBool,
}

impl Attachment {
    /// # Safety
    /// The name came from [`Attachments::attach`], and is not detached during `'a`.
    pub unsafe fn named<'a>(name: u64) -> &'a Attachment {
        // SAFETY: the caller vouches for it.
        unsafe { &*ptr::with_exposed_provenance(name as usize) }
    }

    pub fn mark(&self) -> Result<Mark> {
        let mark = self.pass.mark()?;
        if self.is_orphaned.load(Relaxed) {
            return Err(Code::Unreachable.because("the memory's owner has exited"));
        }
        Ok(mark)
    }
}

/// Memory that regions share. It stays mapped for a while after the last has gone, as programs grant it again.
struct Cached {
    remote: Arc<Remote>,
    /// For how many sweeps no grant has led to it.
    unused_for: u8,
}

#[derive(Default)]
struct State {
    open: Slab<Arc<Attachment>>,
    cache: HashMap<Identity, Cached>,
    swept_at: Option<Instant>,
}

#[derive(Default)]
pub struct Attachments {
    passes: Passes,
    state: Mutex<State>,
    /// Something may be mapped.
    needs_sweeping: AtomicBool,
}

impl Attachments {
    pub fn attach(&self, key: &Key) -> Result<u64> {
        let pass = self.passes.open(key)?;
        let Note { memory, gpu, source } = Note::decode(pass.terms().note)?;
        let end = pass.terms().address.checked_sub(memory.base).and_then(|at| at.checked_add(pass.terms().length));
        if end.is_none_or(|end| end > memory.length) {
            return Err(Code::Invalid.because("the peer's region lies outside its allocation"));
        }
        let State { open, cache, .. } = &mut *lock(&self.state);
        let cached = cache.entry(memory).or_insert_with(|| Cached { remote: Remote::new(memory), unused_for: 0 });
        cached.unused_for = 0;
        let (number, remote, is_local) = (open.vacant_key(), cached.remote.clone(), memory.owner == this_process());
        let made = Arc::new(Attachment { number, pass, gpu, source, remote, is_local, is_orphaned: false.into() });
        let name = Arc::as_ptr(&made).expose_provenance() as u64;
        open.insert(made);
        Ok(name)
    }

    /// # Safety
    /// The name came from [`Attachments::attach`], and is not used again.
    pub unsafe fn detach(&self, name: u64) {
        // SAFETY: the caller vouches for the name, and the reference ends here.
        let number = unsafe { Attachment::named(name) }.number;
        let State { open, cache, .. } = &mut *lock(&self.state);
        let Some(identity) = open.try_remove(number).map(|gone| gone.remote.identity) else { return };
        if cache.get(&identity).is_some_and(|it| Arc::strong_count(&it.remote) == 1 && !it.remote.is_mapped()) {
            cache.remove(&identity);
        }
    }

    /// Follows the opening of a mapping.
    pub(super) fn note_mapping(&self) {
        self.needs_sweeping.store(true, SeqCst);
    }

    pub(super) fn needs_sweeping(&self) -> bool {
        self.needs_sweeping.load(Relaxed)
    }

    /// Finds the owners that have exited, and unmaps what no grant leads to, if it is time to look.
    pub(super) fn sweep(&self) {
        let Ok(mut state) = self.state.try_lock() else { return };
        let State { open, cache, swept_at } = &mut *state;
        if swept_at.is_some_and(|then| then.elapsed() < RECHECK) {
            return;
        }
        *swept_at = Some(Instant::now());
        self.needs_sweeping.store(false, SeqCst);
        cache.values_mut().for_each(|cached| cached.unused_for = cached.unused_for.saturating_add(1));
        let mut have_exited = HashMap::new();
        for (_, attachment) in open.iter().filter(|(_, it)| it.pass.is_live() && !it.is_orphaned.load(Relaxed)) {
            if *have_exited.entry(attachment.pass.owner()).or_insert_with(|| attachment.pass.is_orphaned()) {
                attachment.is_orphaned.store(true, Relaxed);
            } else if let Some(cached) = cache.get_mut(&attachment.remote.identity) {
                cached.unused_for = 0;
            }
        }
        let mut stale = Vec::new();
        cache.retain(|_, Cached { remote, unused_for }| {
            let is_attached = Arc::strong_count(remote) > 1;
            match (remote.is_mapped(), *unused_for > 1) {
                (true, true) => stale.push(remote.clone()),
                (true, false) => self.note_mapping(),
                (false, _) => {}
            }
            is_attached || *unused_for <= 1
        });
        // Closing a mapping takes a while.
        drop(state);
        stale.iter().for_each(|remote| remote.unmap());
    }
}
