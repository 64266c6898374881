//! Access to a peer's registered memory.

use laneway_plugin_api::{Atomic, Capability, Class, DeviceFlags, Key, Operation, Registration};

use super::{size_near, sizes};
use crate::report::{Check, applies_if, require};
use crate::rig::{Memory, NEAR, Rig, pattern};

/// Memory on the far side, with exactly these rights.
fn region(rig: &mut Rig, claim: &Capability, length: usize, access: u32) -> Check<Memory> {
    let memory = rig.buffer(rig.far(), &Capability { flags: 0, ..*claim }, length)?;
    rig.register(rig.far(), memory, access)
}

pub(super) fn puts_are_visible_after_a_flush(rig: &mut Rig) -> Check {
    let (claims, (near, _)) = (rig.claims(Operation::PUT)?, rig.connect()?);
    for claim in &claims {
        for length in sizes(claim) {
            let (local, remote) = (rig.filled(NEAR, claim, length)?, region(rig, claim, length, Registration::WRITE)?);
            let (sent, putting) = (local.read(), rig.access(near, claim, &local, &remote)?);
            rig.succeed(putting)?;
            local.write(&vec![0; length]);
            rig.flush(near).and_then(|flushing| rig.succeed(flushing))?;
            require!(remote.read() == sent, "a put of {length} bytes was not there after a flush");
        }
    }
    Ok(())
}

pub(super) fn gets_read_the_peer(rig: &mut Rig) -> Check {
    let (claims, (near, _)) = (rig.claims(Operation::GET)?, rig.connect()?);
    for claim in &claims {
        for length in sizes(claim) {
            let (local, remote) = (rig.buffer(NEAR, claim, length)?, region(rig, claim, length, Registration::READ)?);
            remote.write(&pattern(length as u64, length));
            rig.access(near, claim, &local, &remote).and_then(|getting| rig.succeed(getting))?;
            require!(local.read() == remote.read(), "a get of {length} bytes read other data");
        }
    }
    Ok(())
}

pub(super) fn a_put_without_the_right_fails(rig: &mut Rig) -> Check {
    put_is_denied(rig, Registration::READ)
}

pub(super) fn memory_for_gets_is_closed_to_puts(rig: &mut Rig) -> Check {
    applies_if(rig.device.flags.has(DeviceFlags::LOCAL_WRITE), "it does not know the right to write locally")?;
    let (claim, (near, _)) = (rig.claim(Operation::GET)?, rig.connect()?);
    let length = size_near(&claim, 100);
    let local = rig.buffer(NEAR, &Capability { flags: 0, ..claim }, length)?;
    let local = rig.register(NEAR, local, Registration::LOCAL_WRITE)?;
    let remote = region(rig, &claim, length, Registration::READ)?;
    remote.write(&pattern(1, length));
    rig.access(near, &claim, &local, &remote).and_then(|getting| rig.succeed(getting))?;
    require!(local.read() == remote.read(), "a get into memory that only this side may write read other data");
    put_is_denied(rig, Registration::LOCAL_WRITE)
}

fn put_is_denied(rig: &mut Rig, access: u32) -> Check {
    let (claim, (near, _)) = (rig.claim(Operation::PUT)?, rig.connect()?);
    let length = size_near(&claim, 100);
    let (local, remote) = (rig.filled(NEAR, &claim, length)?, region(rig, &claim, length, access)?);
    let (putting, flushing) = (rig.access(near, &claim, &local, &remote)?, rig.flush(near)?);
    let (put, flush) = (rig.outcome(putting)?, rig.outcome(flushing)?);
    require!(remote.is_untouched(), "memory that is not open to writes was written");
    require!(put.is_err() || flush.is_err(), "neither a denied put nor its flush failed");
    Ok(())
}

pub(super) fn atomics_return_the_old_value(rig: &mut Rig) -> Check {
    let (claims, (near, _)) = (rig.claims(Operation::ATOMIC)?, rig.connect()?);
    let mut words: Vec<_> = claims.into_iter().flat_map(|claim| [(claim, 4_u32), (claim, 8)]).collect();
    words.retain(|(claim, width)| size_near(claim, (*width).into()) == *width as usize);
    require!(!words.is_empty(), "it claims atomics, but on words of neither 4 nor 8 bytes");
    for (claim, width) in words {
        let aligned = Capability { alignment: claim.alignment.max(width), ..claim };
        let word = region(rig, &aligned, width as usize, Registration::ATOMIC)?;
        word.write(&[0; 8]);
        let (address, ones) = (word.span.address as u64, u64::MAX >> (64 - 8 * width));
        for (operation, operand, expected, old) in [
            (Atomic::SWAP, ones, 0, 0),
            (Atomic::ADD, 13, 0, ones),
            (Atomic::AND, 6, 0, 12),
            (Atomic::OR, 5, 0, 4),
            (Atomic::XOR, 3, 0, 5),
            (Atomic::COMPARE_SWAP, 9, 7, 6),
            (Atomic::COMPARE_SWAP, 9, 6, 6),
            (Atomic::ADD, 0, 0, 9),
        ] {
            let atomic = Atomic { operation, width, address, operand, expected };
            let found = rig.atomic(near, &atomic, &word.registration.key).and_then(|token| rig.succeed(token))?;
            require!(found == old, "{atomic:?} found {found}, not {old}");
        }
    }
    Ok(())
}

pub(super) fn allocated_memory_is_mapped(rig: &mut Rig) -> Check {
    let length = size_near(&rig.claim(Operation::MAP)?, 100_000);
    let owned = rig.allocate(rig.far(), Class::HOST, length)?;
    require!(owned.read().iter().all(|&byte| byte == 0), "allocated memory is not zeroed");
    let owned = rig.register(rig.far(), owned, Registration::READ | Registration::WRITE)?;
    let mapped = rig.map(NEAR, &owned.registration.key)?;
    for (seed, writer, reader) in [(1, owned, mapped), (2, mapped, owned)] {
        writer.write(&pattern(seed, length));
        require!(reader.read().starts_with(&pattern(seed, length)), "a mapping and its memory hold different bytes");
    }
    require!(rig.map(NEAR, &Key::EMPTY).is_err(), "an empty key was mapped");
    rig.release_memory()?;
    // The mapping must stay safe to touch once its owner has freed the memory.
    mapped.write(&pattern(3, length));
    Ok(())
}
