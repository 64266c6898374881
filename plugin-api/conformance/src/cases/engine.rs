//! A memory engine's allocations and copies.

use laneway_plugin_api::{Capability, Class, Operation, Registration};

use super::sizes;
use crate::report::{Check, applies_if, require};
use crate::rig::{Memory, NEAR, Rig, pattern};

/// Memory that is offered on any device is tried on the first.
fn staging_classes(rig: &Rig) -> Vec<Class> {
    rig.device.staging.iter().filter_map(|class| class.beside(&class.on(0))).collect()
}

pub(super) fn staging_memory_is_allocated_and_recognised(rig: &mut Rig) -> Check {
    applies_if(!rig.device.staging.is_empty(), "it has no staging classes")?;
    let domain = rig.sides[NEAR].domain.clone();
    let ordinary = domain.query(&raw const domain as u64, false);
    require!(ordinary.is_none_or(|found| found.class.is_host()), "the stack was taken for {ordinary:?}");
    for class in staging_classes(rig) {
        let memory = rig.allocate(NEAR, class, 100_000)?;
        let (first, bytes) = (memory.span.address as u64, pattern(1, 100_000));
        if class.is_host() {
            memory.write(&bytes);
            require!(memory.read().starts_with(&bytes), "memory of {class} does not keep its bytes");
        } else if !rig.is_transport {
            for address in [first, first + 99_999] {
                let found = domain.query(address, false);
                let describes = found.is_some_and(|found| {
                    let start = found.allocation.address as u64;
                    let within = (start..start.saturating_add(found.allocation.length as u64)).contains(&address);
                    within && class.admits(&found.class) && found.dmabuf == -1
                });
                require!(describes, "an address in memory of {class} was described as {found:?}");
            }
        }
    }
    Ok(())
}

/// Tries each pair of classes that the engine claims and can allocate, ordinary memory included.
pub(super) fn copies_move_every_byte(rig: &mut Rig) -> Check {
    let classes = [&[Class::HOST], &staging_classes(rig)[..]].concat();
    let mut copies = Vec::new();
    for claim in rig.sane_claims(Operation::COPY) {
        for &source in classes.iter().filter(|class| claim.source.admits(class)) {
            let destinations = classes.iter().filter(|class| claim.destination.admits(class));
            copies.extend(destinations.map(|&destination| Capability { source, destination, ..claim }));
        }
    }
    let mut tried = 0;
    for copy in &copies {
        for length in sizes(copy) {
            let Some(chain) = chain(&copies, copy, length) else { continue };
            tried += 1;
            require!(
                carries(rig, &chain, length)?,
                "{length} bytes changed from {} to {}",
                copy.source,
                copy.destination
            );
        }
    }
    applies_if(tried > 0, "it claims no copy between memory that it can allocate and fill")
}

/// `copy`, with a copy before and after it where the CPU cannot touch that end.
fn chain(copies: &[Capability], copy: &Capability, length: usize) -> Option<Vec<Capability>> {
    let fitting = || copies.iter().filter(|other| (other.min_size..=other.max_size).contains(&(length as u64)));
    let mut chain = vec![*copy];
    if !copy.source.is_host() {
        chain.insert(0, *fitting().find(|other| other.source.is_host() && other.destination == copy.source)?);
    }
    if !copy.destination.is_host() {
        chain.push(*fitting().find(|other| other.source == copy.destination && other.destination.is_host())?);
    }
    Some(chain)
}

/// Whether bytes come out of a chain of copies as they went in.
fn carries(rig: &mut Rig, chain: &[Capability], length: usize) -> Check<bool> {
    let bytes = pattern(length as u64, length);
    let mut from = memory(rig, &chain[0], chain[0].source, length)?;
    from.write(&bytes);
    for copy in chain {
        let to = memory(rig, copy, copy.destination, length)?;
        rig.copy(copy, &from, &to).and_then(|copying| rig.succeed(copying))?;
        from = to;
    }
    let arrived = from.read() == bytes;
    rig.release_memory()?;
    Ok(arrived)
}

fn memory(rig: &mut Rig, claim: &Capability, class: Class, length: usize) -> Check<Memory> {
    if class == Class::HOST {
        return rig.buffer(NEAR, claim, length);
    }
    let whole = rig.allocate(NEAR, class, length)?;
    let memory = whole.part(0, length);
    let registers = claim.flags & Capability::REGISTERED != 0;
    if registers { rig.register(NEAR, memory, Registration::READ | Registration::WRITE) } else { Ok(memory) }
}
