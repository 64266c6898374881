//! Frames whose body goes from one user's memory to the other's.

use laneway_plugin_api::abi::MIN_FRAME;
use laneway_plugin_api::{Capability, Operation, Token};

use super::{size_near, sizes};
use crate::report::{Check, applies_if, require};
use crate::rig::{End, Memory, Rig};

/// More than a wire is likely to hold.
const LARGE: u64 = 16 << 20;

/// Waits for the last frame sent to `end`, and returns the bytes that it left unplaced.
pub(super) fn arrival(rig: &mut Rig, end: End) -> Check<Vec<u8>> {
    rig.until("a bulk frame to arrive", |rig| Ok(rig[end].expected.is_empty()))?;
    Ok(std::mem::take(&mut rig[end].unplaced))
}

fn place(rig: &mut Rig, end: End, claim: &Capability, length: usize) -> Check<(Token, Memory)> {
    let into = rig.buffer(rig[end].side, claim, length)?;
    Ok((rig.place(end, &into.cut(claim))?, into))
}

/// Places the bytes that are `due`, if there are any, while a frame from `from` follows them.
fn receive(rig: &mut Rig, (from, to): (End, End), claim: &Capability, due: &[u8]) -> Check {
    let placing = (!due.is_empty()).then(|| place(rig, to, claim, due.len())).transpose()?;
    rig.send(from, 8, false)?;
    if let Some((token, into)) = placing {
        rig.succeed(token)?;
        require!(into.read() == due, "{} placed bytes differ from those sent", due.len());
    }
    rig.drain()
}

fn send(rig: &mut Rig, end: End, claim: &Capability, prefix: usize, length: usize) -> Check<(Token, Memory)> {
    let body = rig.filled(rig[end].side, claim, length)?;
    Ok((rig.send_bulk(end, claim, prefix, &body)?, body))
}

pub(super) fn bulk_data_is_placed_in_order_among_frames(rig: &mut Rig) -> Check {
    let (claims, (near, far)) = (rig.claims(Operation::BULK)?, rig.connect()?);
    for claim in &claims {
        for (length, prefix) in sizes(claim).into_iter().flat_map(|length| [(length, 0), (length, MIN_FRAME)]) {
            rig.send(near, 8, true)?;
            let (sending, _) = send(rig, near, claim, prefix, length)?;
            let due = arrival(rig, far)?;
            receive(rig, (near, far), claim, &due)?;
            rig.succeed(sending)?;
        }
    }
    Ok(())
}

pub(super) fn bulk_data_with_no_place_is_dropped(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::BULK)?, rig.connect()?);
    for thirds_placed in [0, 1, 2] {
        let (sending, _) = send(rig, near, &claim, 16, size_near(&claim, 1 << 20))?;
        let due = arrival(rig, far)?;
        receive(rig, (near, far), &claim, &due[..due.len() * thirds_placed / 3])?;
        rig.succeed(sending)?;
    }
    Ok(())
}

pub(super) fn a_recalled_bulk_send_arrives_whole(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::BULK)?, rig.connect()?);
    let (sending, body) = send(rig, near, &claim, 16, size_near(&claim, LARGE))?;
    applies_if(rig.is_pending(sending), "its bulk sends are done at once")?;
    if rig.recall(near, sending)?.is_some() {
        rig[near].pending_frames += 1;
    } else {
        rig.poll_only(Some(near));
        rig.succeed(sending)?;
        rig.poll_only(None);
    }
    body.write(&vec![0; body.span.length]);
    let due = arrival(rig, far)?;
    receive(rig, (near, far), &claim, &due)
}

pub(super) fn a_recalled_placement_leaves_the_rest_unplaced(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::BULK)?, rig.connect()?);
    let (sending, _) = send(rig, near, &claim, 16, size_near(&claim, LARGE))?;
    let due = arrival(rig, far)?;
    applies_if(!due.is_empty(), "its bulk frames arrive whole")?;
    let (placing, into) = place(rig, far, &claim, due.len())?;
    rig.step()?;
    rig.poll_only(Some(far));
    let written = match rig.recall(far, placing)? {
        Some(written) => written as usize,
        None => rig.succeed(placing).map(|_| due.len())?,
    };
    rig.poll_only(None);
    let at_recall = into.read();
    require!(written <= due.len(), "a placement of {} bytes says that it wrote {written}", due.len());
    require!(at_recall[..written] == due[..written], "the {written} bytes that a recalled placement wrote are wrong");
    receive(rig, (near, far), &claim, &due[written..])?;
    require!(into.read() == at_recall, "memory was written after its recall");
    rig.succeed(sending).map(drop)
}

pub(super) fn a_link_that_is_down_places_nothing(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::BULK)?, rig.connect()?);
    send(rig, near, &claim, 16, size_near(&claim, LARGE))?;
    let due = arrival(rig, far)?;
    applies_if(!due.is_empty(), "its bulk frames arrive whole")?;
    let (_, into) = place(rig, far, &claim, due.len())?;
    rig.close(far, false)?;
    rig.until_down(far)?;
    let when_down = into.read();
    rig.until_down(near)?;
    rig.idle()?;
    require!(into.read() == when_down, "memory was written after its link was reported down");
    Ok(())
}
