//! What users carry between processes themselves: addresses and remote keys, with the plugins' parts within them.
//!
//! The first byte of an input picks how it is read. Nothing here opens a link: only the tape ever gets that far.

use std::cell::RefCell;

use laneway_core::Address;
use laneway_plugin_api::host::Port;
use laneway_plugin_api::{Class, Key, Pointer};

use crate::{assert_printable, domain, wire};

thread_local! {
    static PORTS: RefCell<[Port; 2]> = RefCell::new(
        [domain(laneway_mm::entry, "memory"), domain(laneway_tcp::entry, "lo")].map(|it| it.open_port().unwrap()),
    );
}

/// Puts the length and the checksum right, which a fuzzer never would.
fn resealed(bytes: &[u8]) -> Vec<u8> {
    let Some((lead, body)) = bytes.get(..4).zip(bytes.get(6..bytes.len().saturating_sub(4))) else {
        return bytes.into();
    };
    let mut bytes = [lead, &(body.len() as u16).to_le_bytes(), body].concat();
    let sum = bytes.iter().fold(0x811c_9dc5_u32, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    bytes.extend(sum.to_le_bytes());
    bytes
}

pub fn address_seeds() -> Vec<Vec<u8>> {
    let address = &wire::peer().address;
    let (bytes, text) = (address.to_bytes(), address.to_string().into_bytes());
    assert_eq!(resealed(&bytes), bytes, "the seal has changed");
    let [mm, tcp] = PORTS.with_borrow(|ports| ports.each_ref().map(|port| port.address().to_vec()));
    [bytes.clone(), text, bytes, mm, tcp].iter().zip(0..).map(|(seed, way)| [&[way], &seed[..]].concat()).collect()
}

pub fn address(input: &[u8]) {
    let Some((way, bytes)) = input.split_first() else { return };
    let read = match way % 5 {
        0 => Address::from_bytes(bytes),
        1 => String::from_utf8_lossy(bytes).parse(),
        2 => Address::from_bytes(&resealed(bytes)),
        way => {
            let judged = PORTS.with_borrow_mut(|ports| ports[usize::from(way) - 3].reaches(bytes));
            return judged.unwrap_or_else(assert_printable);
        }
    };
    let Ok(address) = read.map_err(assert_printable) else { return };
    assert_printable(format_args!("{address:?}"));
    assert_eq!(address.to_string().parse().as_ref(), Ok(&address));
    wire::connect_to(&address);
}

pub fn key_seeds() -> Vec<Vec<u8>> {
    let keys = wire::peer().keys.iter().flat_map(|key| [0, 1].map(|way| [&[way], &key[..]].concat()));
    keys.chain([[&[2][..], &[0; 72]].concat()]).collect()
}

pub fn key(input: &[u8]) {
    let Some((way, bytes)) = input.split_first() else { return };
    match way % 3 {
        0 => wire::access_by(bytes),
        1 => wire::access_by(&resealed(bytes)),
        _ => map(bytes),
    }
}

/// Maps by a live key of mm's with the bits in `damage` flipped, except in the process's id: it stays this one's.
fn map(damage: &[u8]) {
    const PROCESS: std::ops::Range<usize> = 16..24;
    thread_local! {
        static MM: std::sync::Arc<laneway_plugin_api::host::Domain> = domain(laneway_mm::entry, "memory");
    }
    let mm = MM.with(Clone::clone);
    let memory = mm.allocate(&Class::HOST, 5000).unwrap();
    // SAFETY: the memory is freed last, and a mapping is read only within its length.
    unsafe {
        let registration =
            mm.register(memory, &Pointer::of(Class::HOST, memory), laneway_plugin_api::Registration::READ).unwrap();
        let whole = registration.key.as_bytes();
        assert_eq!(whole[PROCESS], u64::from(std::process::id()).to_le_bytes(), "the key's layout has changed");
        let flipped =
            |(at, flips): (usize, &u8)| whole.get(at).unwrap_or(&0) ^ if PROCESS.contains(&at) { 0 } else { *flips };
        let key = Key::new(&damage.iter().enumerate().map(flipped).collect::<Vec<_>>()).unwrap_or(Key::EMPTY);
        if let Ok(mapped) = mm.map(&key).map_err(assert_printable) {
            assert_eq!((mapped.length, mapped.address.add(mapped.length - 1).read_volatile()), (memory.length, 0));
            mm.unmap(mapped);
        }
        mm.deregister(registration.handle);
        mm.free(memory);
    }
}
