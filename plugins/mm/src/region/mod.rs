//! Memory that peers map from a key alone, by opening the owner's descriptor under `/proc`.
//!
//! A domain's allocations are extents of a few files, so that they take few descriptors however many there are.

mod extent;
mod files;
mod key;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard, Weak};

use laneway_local::file::{Mapping, listed_pid};
use laneway_local::system::{failed, random};
use laneway_plugin_api::{Class, Code, Key, Registration, Result, Span};

use self::extent::{Extent, FREED, Word};
pub use self::files::file_name;
use self::files::{File, Files};
use self::key::RegionKey;

/// The handle of a registration that gives peers no right. Any other is an allocation's address plus a [`Word`].
const CLOSED: u64 = 0;

/// Where some bytes of an allocation are among its owner's files.
#[derive(Clone, Copy)]
pub struct Home {
    pub descriptor: u32,
    /// The unguessable part of the file's name.
    pub name: u64,
    pub offset: u64,
}

struct Allocation {
    mapping: Mapping,
    file: Arc<File>,
    extent: Extent,
    /// Its registrations for reading alone, and those for writing.
    openings: [Opening; 2],
}

/// Registrations with the same rights share a key, which ends with the last of them.
#[derive(Default)]
struct Opening {
    registrations: u64,
    secret: u64,
}

#[derive(Default)]
struct Tables {
    files: Files,
    /// By address.
    allocations: BTreeMap<usize, Allocation>,
    /// Freed while a peer mapped them. The last peer to unmap one gives its memory back, unless it dies first.
    lingering: VecDeque<(Weak<File>, Extent)>,
    /// Peers' memory, by address.
    mappings: HashMap<usize, (Mapping, RegionKey)>,
}

/// What a domain has allocated, registered and mapped.
#[derive(Default)]
pub struct Regions {
    tables: RwLock<Tables>,
    /// The lowest address that an allocation has had, negated, and the highest end. Other buffers need no lock.
    bounds: [AtomicUsize; 2],
}

impl Regions {
    fn tables(&self) -> RwLockWriteGuard<'_, Tables> {
        self.tables.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Finds memory that lies within one allocation.
    pub fn home_of(&self, memory: Span) -> Option<Home> {
        let (start, [lowest, highest]) = (memory.address.addr(), self.bounds.each_ref().map(|it| it.load(Relaxed)));
        if !(!lowest..highest).contains(&start) {
            return None;
        }
        let tables = self.tables.read().unwrap_or_else(PoisonError::into_inner);
        let (base, Allocation { file, extent, .. }) = tables.allocations.range(..=start).next_back()?;
        let (within, descriptor) = ((start - base) as u64, file.as_fd().as_raw_fd() as u32);
        let home = Home { descriptor, name: file.name, offset: extent.offset + within };
        (within.saturating_add(memory.length as u64) <= extent.length).then_some(home)
    }

    pub fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        if !class.admits(&Class::HOST.with(Class::EXPORTABLE)) {
            return Err(Code::Unsupported.because(format!("mm allocates host memory, not {class}")));
        }
        // The kernel would meet a hopeless request by killing processes.
        let host = rustix::system::sysinfo();
        let most = (host.totalram as u128 + host.totalswap as u128) * u128::from(host.mem_unit);
        if length as u128 > most {
            return Err(Code::Exhausted.because(format!("cannot allocate {length} bytes on a host that has {most}")));
        }
        self.revisit_lingering();
        let (file, extent) = self.tables().files.extend(length as u64)?;
        // Mapping is quick, so a lack of address space shows before the memory is taken.
        let mapping = Mapping::part(&*file, extent.offset, extent.size() as usize, true)?;
        if let Err(errno) = extent.reserve(file.as_fd()) {
            extent.reclaim(file.as_fd());
            return Err(failed(&format!("reserve {length} bytes of shared memory"), errno));
        }
        let (address, openings) = (mapping.base(), Default::default());
        self.bounds[0].fetch_max(!address.addr(), Relaxed);
        self.bounds[1].fetch_max(address.addr() + length, Relaxed);
        self.tables().allocations.insert(address.addr(), Allocation { mapping, file, extent, openings });
        Ok(Span { address, length })
    }

    pub fn free(&self, memory: Span) {
        let Some(allocation) = self.tables().allocations.remove(&memory.address.addr()) else { return };
        if allocation.file.is_inherited() {
            return;
        }
        for (word, value) in [(Word::ReadStamp, 0), (Word::WriteStamp, 0), (Word::State, FREED)] {
            allocation.publish(word, value);
        }
        let Allocation { mapping, file, extent, .. } = allocation;
        drop(mapping);
        self.revisit_lingering();
        self.reclaim(&file, extent);
    }

    fn reclaim(&self, file: &Arc<File>, extent: Extent) {
        if !extent.reclaim(file.as_fd()) {
            self.tables().lingering.push_back((Arc::downgrade(file), extent));
        }
    }

    /// Tries two lingering extents again. That is more than a call adds, so the list is never much longer than needed.
    fn revisit_lingering(&self) {
        for _ in 0..2 {
            let Some((file, extent)) = self.tables().lingering.pop_front() else { break };
            if let Some(file) = file.upgrade().filter(|file| !file.is_inherited()) {
                self.reclaim(&file, extent);
            }
        }
    }

    pub fn register(&self, memory: Span, access: u32) -> Result<Registration> {
        let mut tables = self.tables();
        let is_whole = |found: &&mut Allocation| found.extent.length == memory.length as u64;
        let found = tables.allocations.get_mut(&memory.address.addr()).filter(is_whole);
        let Some(allocation) = found.filter(|found| !found.file.is_inherited()) else {
            let text = "peers can map only a whole allocation that mm has made in this process";
            return Err(Code::RefusedBuffer.because(text));
        };
        let mut key = RegionKey {
            pid: listed_pid(),
            descriptor: allocation.file.as_fd().as_raw_fd() as u64,
            name: allocation.file.name,
            extent: allocation.extent,
            is_writable: access & (Registration::WRITE | Registration::ATOMIC) != 0,
            secret: 0,
        };
        if !key.is_writable && access & Registration::READ == 0 {
            return Ok(Registration { handle: CLOSED, key: key.encode() });
        }
        let word = Word::stamp_for(key.is_writable);
        let opening = &mut allocation.openings[word as usize];
        key.secret = if opening.registrations == 0 { random()?.max(1) } else { opening.secret };
        *opening = Opening { registrations: opening.registrations + 1, secret: key.secret };
        allocation.publish(word, key.stamp());
        Ok(Registration { handle: memory.address.addr() as u64 + word as u64, key: key.encode() })
    }

    pub fn deregister(&self, handle: u64) {
        let (address, word) = (handle as usize & !1, Word::stamp_for(handle & 1 == Word::WriteStamp as u64));
        let mut tables = self.tables();
        let Some(allocation) = tables.allocations.get_mut(&address) else { return };
        let opening = &mut allocation.openings[word as usize];
        opening.registrations = opening.registrations.saturating_sub(1);
        if opening.registrations == 0 && !allocation.file.is_inherited() {
            allocation.publish(word, 0);
        }
    }

    pub fn map(&self, key: &Key) -> Result<Span> {
        let key = RegionKey::decode(key)?;
        let mapping = key.map()?;
        let memory = Span { address: mapping.base(), length: key.extent.length as usize };
        self.tables().mappings.insert(memory.address.addr(), (mapping, key));
        Ok(memory)
    }

    pub fn unmap(&self, memory: Span) {
        let Some((mapping, key)) = self.tables().mappings.remove(&memory.address.addr()) else { return };
        drop(mapping);
        key.reclaim_if_freed();
    }
}

impl Allocation {
    fn publish(&self, word: Word, value: u64) {
        let place = self.mapping.base().wrapping_add(self.extent.place_of(word) as usize);
        // SAFETY: the mapping covers the extent's words, which lie beyond what its user was given.
        unsafe { place.cast::<[u8; 8]>().write_volatile(value.to_le_bytes()) };
    }
}
