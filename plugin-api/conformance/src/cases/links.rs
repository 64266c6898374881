//! How links begin and end.

use std::net::{Ipv4Addr, SocketAddr};

use laneway_plugin_api::abi::{MAX_ADDRESS, MIN_FRAME};
use laneway_plugin_api::{Code, DeviceFlags, Operation};

use crate::report::{Check, applies_if, require};
use crate::rig::{NEAR, Rig};

pub(super) fn claims_make_sense(rig: &mut Rig) -> Check {
    require!(!rig.device.capabilities.is_empty(), "the device claims nothing");
    for claim in &rig.device.capabilities {
        require!(claim.is_sane(), "the figures of {claim:?} make no sense");
        let operation = claim.operation;
        let is_local = [Operation::COPY, Operation::REDUCE].contains(&operation);
        let needs_links = (Operation::FRAMES..=Operation::ATOMIC).contains(&operation);
        require!(!(is_local && rig.is_transport), "a transport claims {operation:?}, which only a memory engine does");
        require!(!needs_links || rig.is_transport, "it claims {operation:?}, but has no `connect`");
        let carries_small_frames = claim.min_size == 0 && claim.max_size >= MIN_FRAME as u64;
        require!(
            claim.operation != Operation::FRAMES || carries_small_frames,
            "frames must take 0 to {MIN_FRAME} bytes"
        );
    }
    if rig.is_transport {
        require!(rig.claim(Operation::FRAMES).is_ok(), "a transport must claim frames on host memory");
        let address = rig.far_address()?;
        require!((1..=MAX_ADDRESS).contains(&address.len()), "an address has {} bytes", address.len());
        rig.connect()?;
        require!(rig.far_address()? == address, "a port's address changed");
    }
    Ok(())
}

pub(super) fn a_damaged_address_is_refused(rig: &mut Rig) -> Check {
    applies_if(rig.is_transport, "it is no transport")?;
    let address = rig.far_address()?;
    rig.fail_to_open(|port| port.connect(&[]))?;
    rig.fail_to_open(|port| port.connect(&address[..address.len().saturating_sub(1).min(1)]))
}

pub(super) fn a_graceful_close_delivers_every_frame(rig: &mut Rig) -> Check {
    rig.claim(Operation::FRAMES)?;
    let (near, far) = rig.connect()?;
    // Input that the closer never reads must not cost it its output.
    rig.send(far, 8, false)?;
    rig.flood(near, MIN_FRAME)?;
    rig.close(near, true)?;
    rig.poll_only(Some(near));
    rig.idle()?;
    rig.poll_only(None);
    rig.until_down(near)?;
    if rig.far() != NEAR {
        rig.sides[NEAR].close();
    }
    rig.until_down(far)?;
    require!(rig[far].expected.is_empty(), "{} frames were lost", rig[far].expected.len());
    Ok(())
}

pub(super) fn a_forced_close_needs_no_help_from_the_peer(rig: &mut Rig) -> Check {
    rig.claim(Operation::FRAMES)?;
    for graceful_first in [false, true] {
        let (near, far) = rig.connect()?;
        rig.flood(near, MIN_FRAME)?;
        if graceful_first {
            rig.close(near, true)?;
        }
        rig.close(near, false)?;
        for end in [near, far] {
            rig.poll_only(Some(end));
            rig.until_down(end)?;
            let (port, link) = rig.port_of(end)?;
            let refusal = port.reserve(link, 8).err().map(|error| error.code());
            require!(refusal == Some(Code::LinkDown), "reserving on a link that is down gave {refusal:?}");
            rig.close(end, false)?;
        }
        rig.poll_only(None);
        rig.idle()?;
    }
    Ok(())
}

pub(super) fn a_link_closed_while_connecting_goes_down(rig: &mut Rig) -> Check {
    applies_if(rig.is_transport, "it is no transport")?;
    let address = rig.far_address()?;
    let id = rig.sides[NEAR].port()?.connect(&address)?;
    let near = rig.add_link(NEAR, id)?;
    rig.close(near, false)?;
    rig.poll_only(Some(near));
    rig.until_down(near)?;
    rig.poll_only(None);
    Ok(())
}

pub(super) fn a_closed_port_takes_its_links_down(rig: &mut Rig) -> Check {
    rig.needs_two_sides()?;
    let ((near, far), address) = (rig.connect()?, rig.far_address()?);
    let side = rig[far].side;
    rig.sides[side].close();
    rig.until_down(near)?;
    if rig.device.flags.has(DeviceFlags::RELAYED) { Ok(()) } else { rig.fail_to_open(|port| port.connect(&address)) }
}

pub(super) fn link_numbers_are_used_again(rig: &mut Rig) -> Check {
    for round in 0..64 {
        let (near, far) = rig.connect()?;
        let highest = rig[near].id.max(rig[far].id);
        require!(highest < 32, "link {highest} was given out with two links open; numbers must be dense");
        rig.close(if round % 2 == 0 { near } else { far }, round % 4 < 2)?;
        rig.until_down(near)?;
        rig.until_down(far)?;
    }
    Ok(())
}

pub(super) fn a_listener_accepts_dialled_links(rig: &mut Rig) -> Check {
    const LISTENER: u64 = 7;
    applies_if(rig.listens && !rig.device.flags.has(DeviceFlags::RELAYED), "it does not listen")?;
    rig.claim(Operation::FRAMES)?;
    let side = rig.far();
    let bound = rig.sides[side].port()?.listen(LISTENER, (Ipv4Addr::LOCALHOST, 0).into())?;
    require!(bound.ip().is_loopback() && bound.port() != 0, "listening on 127.0.0.1:0 bound {bound}");
    let (near, far) = rig.open_link(|port| port.dial(bound))?;
    let accepted = &rig[far].accepted;
    require!(
        matches!(accepted, Some((LISTENER, peer)) if peer.parse::<SocketAddr>().is_ok()),
        "the link was accepted as {accepted:?}, not with its listener and the peer's socket address"
    );
    rig.sides[side].port()?.unlisten(LISTENER);
    rig.fail_to_open(|port| port.dial(bound))?;
    rig.send(near, 8, false)?;
    rig.send(far, 8, false)?;
    rig.drain()
}

pub(super) fn a_link_is_dialled_from_the_chosen_address(rig: &mut Rig) -> Check {
    applies_if(rig.listens && !rig.device.flags.has(DeviceFlags::RELAYED), "it does not listen")?;
    let (side, from) = (rig.far(), SocketAddr::from(([127, 0, 0, 2], 0)));
    let bound = rig.sides[side].port()?.listen(1, (Ipv4Addr::LOCALHOST, 0).into())?;
    let dialled = rig.sides[NEAR].port()?.dial_from(bound, from);
    let is_lacking = dialled.as_ref().is_err_and(|error| error.code() == Code::Unsupported);
    applies_if(!is_lacking, "it does not dial from a chosen address")?;
    let (near, far) = rig.open_link(|_| dialled)?;
    let seen = rig[far].accepted.as_ref().and_then(|(_, peer)| peer.parse::<SocketAddr>().ok());
    require!(seen.is_some_and(|seen| seen.ip() == from.ip()), "a link from {from} was accepted from {seen:?}");
    for (end, expected) in [(near, seen), (far, Some(bound))] {
        let (port, link) = rig.port_of(end)?;
        match port.local_address(link) {
            Err(error) if error.code() == Code::Unsupported => {}
            told => require!(told.as_ref().ok() == expected.as_ref(), "the end at {expected:?} is said to be {told:?}"),
        }
    }
    Ok(())
}
