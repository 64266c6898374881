//! The allocations that the peer of a link has shared. Each is mapped on first use.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use laneway_gpu::{Allocation, Driver, Foreign, Gpu, Handle, Import};
use laneway_plugin_api::{Code, Error, Result};

use crate::exports::MAX_SHARED;
use crate::remote::{Identity, Remote, lock};
use crate::slot::Layout;

/// How many descriptors are kept that the driver has not taken, as while this process has no context.
const MAX_DESCRIPTORS: usize = 64;

struct Known {
    remote: Arc<Remote>,
    source: Source,
    /// Why the driver would not map it, which it is not asked again.
    refusal: OnceCell<Error>,
}

enum Source {
    Foreign(Foreign),
    Handle(Handle),
    Lost,
}

pub struct Imports {
    driver: Driver,
    known: BTreeMap<u64, Known>,
    /// How many have ever been added.
    shares: u64,
    descriptors: usize,
}

/// An allocation of the peer's, as one GPU reaches it.
#[derive(Clone, Copy)]
pub struct Reach {
    /// Its first address at the peer, and here.
    theirs: u64,
    ours: u64,
    length: u64,
}

/// Keeps an allocation of the peer's mapped.
pub struct Held {
    id: u64,
    reach: Reach,
    mapping: Arc<Import>,
}

pub fn outside() -> Error {
    Code::Invalid.because("the peer's buffer lies outside what it has shared")
}

impl Reach {
    pub const NOTHING: Reach = Reach { theirs: 0, ours: 0, length: 0 };
    /// For a peer in this process.
    pub const EVERYTHING: Reach = Reach { length: i64::MAX as u64, ..Reach::NOTHING };

    /// The reach of an allocation of this side's.
    pub fn of(allocation: &Allocation) -> Reach {
        Reach { theirs: allocation.base, ours: allocation.base, length: allocation.length }
    }

    /// Where `length` bytes at an address of the peer's are in this process.
    pub fn locate(self, address: u64, length: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.theirs);
        (offset.checked_add(length)? <= self.length).then_some(self.translate(address))
    }

    pub fn translate(self, address: u64) -> u64 {
        address.wrapping_sub(self.theirs).wrapping_add(self.ours)
    }

    /// Negative if the bytes are none, or are not all within it. Or-ing these checks a list with no branches.
    pub fn strain(self, address: u64, length: u64) -> i64 {
        let offset = address.wrapping_sub(self.theirs);
        let end = offset.wrapping_add(length);
        (offset | length.wrapping_sub(1) | end | self.length.wrapping_sub(end)) as i64
    }
}

impl Imports {
    pub fn new(driver: Driver) -> Imports {
        Imports { driver, known: BTreeMap::new(), shares: 0, descriptors: 0 }
    }

    pub fn add(&mut self, identity: Identity, handle: Option<Handle>) -> Result<()> {
        if self.known.len() >= MAX_SHARED {
            return Err(Code::Invalid.because("the peer has shared too many allocations"));
        }
        self.remove(identity.id);
        let source = handle.map_or(Source::Lost, |handle| self.keep(handle));
        self.known.insert(identity.id, Known { remote: Remote::new(identity), source, refusal: OnceCell::new() });
        self.shares += 1;
        Ok(())
    }

    fn keep(&mut self, handle: Handle) -> Source {
        if !handle.has_descriptor() {
            Source::Handle(handle)
        } else if let Some(Ok(foreign)) = self.driver.active_gpu(None).map(|gpu| Foreign::new(gpu, &handle)) {
            Source::Foreign(foreign)
        } else if self.descriptors < MAX_DESCRIPTORS {
            self.descriptors += 1;
            Source::Handle(handle)
        } else {
            Source::Lost
        }
    }

    pub fn remove(&mut self, id: u64) {
        if let Some(Known { source: Source::Handle(handle), .. }) = self.known.remove(&id) {
            self.descriptors -= usize::from(handle.has_descriptor());
        }
    }

    /// Whether the message has come that says how to map a buffer.
    pub fn knows(&self, layout: Layout, held: &[Held]) -> bool {
        match layout {
            Layout::Run { id, .. } => held.last().is_some_and(|last| last.id == id) || self.known.contains_key(&id),
            Layout::List { shares, .. } => self.shares >= shares,
        }
    }

    /// Maps an allocation on the peer's GPU `theirs` for `gpu`, unless it is the last that is `held`.
    #[inline]
    pub fn map(&self, id: u64, (gpu, theirs): (&'static Gpu, u32), held: &mut Vec<Held>) -> Result<Reach> {
        match held.last() {
            Some(last) if last.id == id && last.mapping.gpu().ordinal() == gpu.ordinal() => Ok(last.reach),
            _ => self.map_another(id, (gpu, theirs), held),
        }
    }

    fn map_another(&self, id: u64, (gpu, theirs): (&'static Gpu, u32), held: &mut Vec<Held>) -> Result<Reach> {
        let known = self.known.get(&id).ok_or_else(outside)?;
        let mapping = known.remote.mapping(gpu).map_or_else(|| self.open(known, gpu, theirs), Ok)?;
        let Identity { base, length, .. } = known.remote.identity;
        let reach = Reach { theirs: base, ours: mapping.address(), length };
        held.push(Held { id, reach, mapping });
        Ok(reach)
    }

    /// The driver has many ways to say that two GPUs do not reach each other. So any failure but a shortage is put down
    /// to the pair, unless that has worked before.
    #[cold]
    fn open(&self, known: &Known, gpu: &'static Gpu, theirs: u32) -> Result<Arc<Import>> {
        /// The ids of each GPU of this process and of a peer's between which a mapping has been opened.
        static PROVEN: Mutex<BTreeSet<[u32; 2]>> = Mutex::new(BTreeSet::new());
        known.refusal.get().cloned().map_or(Ok(()), Err)?;
        let opened = match &known.source {
            Source::Foreign(foreign) => known.remote.open(gpu, foreign),
            Source::Handle(handle) => Foreign::new(gpu, handle).and_then(|foreign| known.remote.open(gpu, &foreign)),
            Source::Lost => Err(Code::Exhausted.because("one side is out of descriptors; raise `ulimit -n`")),
        };
        let (pair, mut proven) = ([gpu.id(), theirs], lock(&PROVEN));
        match (opened, proven.contains(&pair)) {
            (Ok(mapping), _) => {
                proven.insert(pair);
                Ok(mapping)
            }
            (Err(cause), _) if cause.code() != Code::Failed => Err(cause),
            (Err(cause), true) => Err(known.refusal.get_or_init(|| cause).clone()),
            (Err(cause), false) => Err(Code::RefusedClasses.because(cause.text().to_owned())),
        }
    }
}
