//! Memory that peers map.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Class, Code, Key, Pointer, Registration, Result, Span};
use laneway_sandbox::alone;
use rustix::mm::{MprotectFlags, mprotect};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::rig::{domain, fork, isolated, span};

/// Enough allocations that each of a domain's files has several.
const CROWD: usize = 100;
const MIB: usize = 1 << 20;

fn register(domain: &Domain, memory: Span) -> Result<Registration> {
    register_for(domain, memory, Registration::READ | Registration::WRITE)
}

fn register_for(domain: &Domain, memory: Span, access: u32) -> Result<Registration> {
    // SAFETY: the tests register only memory that outlasts the registration.
    unsafe { domain.register(memory, &Pointer::of(Class::HOST, memory), access) }
}

/// A registered allocation, all of whose bytes are `byte`.
fn region(domain: &Domain, length: usize, byte: u8) -> (Span, Registration) {
    let memory = domain.allocate(&Class::HOST, length).unwrap();
    assert!(holds(memory, 0));
    fill(memory, byte);
    (memory, register(domain, memory).unwrap())
}

fn free(domain: &Domain, (memory, made): (Span, Registration)) {
    // SAFETY: both came from this domain, and are not used again.
    unsafe {
        domain.deregister(made.handle);
        domain.free(memory);
    }
}

fn fill(memory: Span, byte: u8) {
    // SAFETY: the tests pass only memory that is mapped for writing, and that nobody else is using.
    unsafe { memory.address.write_bytes(byte, memory.length) };
}

fn holds(memory: Span, byte: u8) -> bool {
    // SAFETY: the tests pass only memory that is mapped, and that nobody else is writing.
    let bytes = unsafe { std::slice::from_raw_parts(memory.address, memory.length) };
    bytes == vec![byte; memory.length]
}

/// This process's descriptors of regions' files.
fn files() -> Vec<PathBuf> {
    let all = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.read_link().is_ok_and(|file| file.to_string_lossy().contains("laneway-region"))).collect()
}

/// The memory behind those files, in whole MiB.
fn taken_mib() -> usize {
    files().iter().map(|path| path.metadata().unwrap().blocks() as usize * 512).sum::<usize>() / MIB
}

#[test]
fn a_key_alone_maps_memory_that_outlives_its_owner() {
    let mut owner = fork(|line| {
        let domain = domain();
        let memory = domain.allocate(&Class::HOST, 10_000).unwrap();
        line.say(register(&domain, memory).unwrap().key.as_bytes());
        line.hear();
        // SAFETY: the byte is within the allocation.
        assert_eq!(unsafe { memory.address.add(9999).read_volatile() }, 7);
    });
    let (domain, key) = (domain(), Key::new(&owner.line.hear()).unwrap());
    let mapped = domain.map(&key).unwrap();
    // SAFETY: the mapping lasts as long as the domain, and the owner only reads.
    let bytes = unsafe { std::slice::from_raw_parts_mut(mapped.address, mapped.length) };
    assert_eq!(bytes, [0; 10_000]);
    bytes[9999] = 7;
    owner.line.say(b"written");
    owner.join();
    assert_eq!(bytes[9999], 7);
    assert_eq!(domain.map(&key).unwrap_err().code(), Code::Denied);
}

#[test]
fn a_damaged_or_revoked_key_maps_nothing() {
    isolated(|| {
        let domain = domain();
        let made = register(&domain, domain.allocate(&Class::HOST, 4096).unwrap()).unwrap();
        let key = made.key.as_bytes();
        assert!(domain.map(&made.key).is_ok());
        // Both ends of each word, but for the owner's pid and descriptor.
        for byte in [0, 1, 4, 5, 6, 7, 8].into_iter().flat_map(|word| [8 * word, 8 * word + 7]) {
            let mut damaged = key.to_vec();
            damaged[byte] ^= 1;
            assert!(domain.map(&Key::new(&damaged).unwrap()).is_err());
        }
        // A length and rights that lead to the same word after the region's bytes.
        let shifted = [&key[..48], &4104_u64.to_le_bytes(), &[0; 8], &key[64..]].concat();
        assert_eq!(domain.map(&Key::new(&shifted).unwrap()).unwrap_err().code(), Code::Denied);
        assert!((0..key.len()).all(|length| domain.map(&Key::new(&key[..length]).unwrap()).is_err()));
        // SAFETY: the registration is live and unused.
        unsafe { domain.deregister(made.handle) };
        register(&domain, domain.allocate(&Class::HOST, 4096).unwrap()).unwrap();
        assert_eq!(domain.map(&made.key).unwrap_err().code(), Code::Denied);
    });
}

#[test]
fn only_whole_allocations_have_keys() {
    let domain = domain();
    let memory = domain.allocate(&Class::HOST, 8192).unwrap();
    for other in [span(&mut [0; 64]), Span { length: 4096, ..memory }] {
        assert_eq!(register(&domain, other).unwrap_err().code(), Code::RefusedBuffer);
    }
}

#[test]
fn an_impossible_allocation_is_an_error() {
    isolated(|| {
        let domain = domain();
        assert_eq!(domain.allocate(&Class::HOST, usize::MAX).unwrap_err().code(), Code::Exhausted);
        assert_eq!(domain.allocate(&Class::named("cuda"), 1).unwrap_err().code(), Code::Unsupported);
        setrlimit(Resource::Fsize, Rlimit { current: Some(1 << 20), maximum: Some(1 << 20) }).unwrap();
        assert!(domain.allocate(&Class::HOST, 2 << 20).unwrap_err().text().contains("ulimit -f"));
    });
}

#[test]
fn thousands_of_regions_take_few_descriptors_from_their_owner_and_none_from_a_peer() {
    alone(|| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
        let (owner, peer) = (domain(), domain());
        let regions: Vec<_> = (0..20_000).map(|at| region(&owner, 100, at as u8)).collect();
        let mapped: Vec<_> = regions.iter().map(|(_, made)| peer.map(&made.key).unwrap()).collect();
        assert!((0..).zip(mapped).all(|(at, memory): (usize, _)| holds(memory, at as u8)));
        assert_eq!(files().len(), 16);
        regions.into_iter().for_each(|region| free(&owner, region));
        assert_eq!(files().len(), 0);
    });
}

#[test]
fn a_freed_region_keeps_its_bytes_for_its_mappings_and_shares_none_with_a_newer_one() {
    let (owner, peer) = (domain(), domain());
    let _others: Vec<_> = (0..CROWD).map(|_| region(&owner, 1, 9)).collect();
    let old: Vec<_> = (0..CROWD).map(|_| region(&owner, 5000, 1)).collect();
    let mapped: Vec<_> = old.iter().step_by(2).map(|(_, made)| peer.map(&made.key).unwrap()).collect();
    old.iter().for_each(|&region| free(&owner, region));
    let new: Vec<_> = (0..CROWD).map(|_| region(&owner, 5000, 2)).collect();

    assert!(mapped.iter().all(|&memory| holds(memory, 1)));
    mapped.iter().for_each(|&memory| fill(memory, 3));
    assert!(new.iter().all(|&(memory, _)| holds(memory, 2)));
    assert!(old.iter().all(|(_, made)| peer.map(&made.key).unwrap_err().code() == Code::Denied));
}

#[test]
fn memory_returns_once_it_is_freed_and_its_last_mapping_has_gone() {
    alone(|| {
        let (owner, peer) = (domain(), domain());
        let _others: Vec<_> = (0..16).map(|_| region(&owner, 1, 9)).collect();
        let [unmapped, mapped, orphaned] = [4, 2, 1].map(|mib| region(&owner, mib * MIB, 1));
        let mut doomed = fork(|line| {
            peer.map(&orphaned.1.key).unwrap();
            line.say(b"mapped");
            line.hear();
        });
        doomed.line.hear();
        let mappings = [(); 2].map(|()| peer.map(&mapped.1.key).unwrap());
        // SAFETY: it came from this domain, and is not used again.
        unsafe { peer.unmap(peer.map(&unmapped.1.key).unwrap()) };
        assert!(holds(unmapped.0, 1) && taken_mib() == 7);

        [unmapped, mapped, orphaned].into_iter().for_each(|region| free(&owner, region));
        for memory in mappings {
            assert_eq!(taken_mib(), 3);
            // SAFETY: as above.
            unsafe { peer.unmap(memory) };
        }
        assert_eq!(taken_mib(), 1);
        drop(doomed);
        region(&owner, 1, 9);
        assert_eq!(taken_mib(), 0);
    });
}

#[test]
fn a_mapping_has_no_more_rights_than_its_key() {
    let domain = domain();
    let memory = domain.allocate(&Class::HOST, 4096).unwrap();
    fill(memory, 5);
    let [closed, read, write, atomic] = [0, Registration::READ, Registration::WRITE, Registration::ATOMIC]
        .map(|access| register_for(&domain, memory, access).unwrap());
    assert_eq!(domain.map(&closed.key).unwrap_err().code(), Code::Denied);
    let readable = domain.map(&read.key).unwrap();
    assert!(holds(readable, 5));
    // SAFETY: more rights would harm nothing.
    assert!(unsafe { mprotect(readable.address.cast(), 4096, MprotectFlags::WRITE) }.is_err());

    // Each key lasts as long as a registration with its rights.
    for (ended, byte) in [(closed, 6), (read, 7), (write, 8)] {
        // SAFETY: the registration is live and unused.
        unsafe { domain.deregister(ended.handle) };
        fill(domain.map(&atomic.key).unwrap(), byte);
        assert!(holds(readable, byte));
    }
    assert_eq!(domain.map(&read.key).unwrap_err().code(), Code::Denied);
}

#[test]
fn a_forked_child_frees_and_allocates_without_touching_its_parents_regions() {
    let domain = domain();
    let regions: Vec<_> = (0..CROWD).map(|_| region(&domain, 100, 1)).collect();
    isolated(|| {
        regions[..CROWD / 2].iter().for_each(|&region| free(&domain, region));
        (0..CROWD).for_each(|_| assert!(holds(domain.map(&region(&domain, 100, 2).1.key).unwrap(), 2)));
    });
    assert!(regions.iter().all(|(_, made)| holds(domain.map(&made.key).unwrap(), 1)));
    (0..CROWD).for_each(|_| _ = region(&domain, 100, 3));
}

#[test]
fn allocations_go_on_when_files_reach_their_size_limit() {
    isolated(|| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(MIB as u64), maximum: Some(MIB as u64) }).unwrap();
        let domain = domain();
        let regions: Vec<_> = (0..CROWD).map(|at| region(&domain, 300_000, at as u8)).collect();
        assert!((0..).zip(regions).all(|(at, (_, made))| holds(domain.map(&made.key).unwrap(), at)));
    });
}
