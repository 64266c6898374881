//! Memory that peers map.

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Class, Code, Key, Pointer, Registration, Result, Span};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::rig::{domain, fork, isolated, span};

fn register(domain: &Domain, memory: Span) -> Result<Registration> {
    // SAFETY: the plugin does not touch memory that it registers.
    unsafe { domain.register(memory, &Pointer::of(Class::HOST, memory), Registration::READ | Registration::WRITE) }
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
        // The version, the host, the name and the length.
        for byte in [0, 8, 32, 40] {
            let mut damaged = key.to_vec();
            damaged[byte] ^= 1;
            assert!(domain.map(&Key::new(&damaged).unwrap()).is_err());
        }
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
