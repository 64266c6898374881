//! Each capability at the edges of what it claims: its least and greatest size, its longest list, and its classes.

use laneway_plugin_api::{Capability, Class, Operation, Registration};

use super::{bulk, size_near};
use crate::Verdict;
use crate::report::{Check, applies_if, require};
use crate::rig::{End, Memory, NEAR, Rig, pattern};

/// A greater limit is tried at this size, which no 24-bit field holds.
const LARGEST: u64 = (16 << 20) + 1;
/// A greater limit is tried with so many entries, which is more than one system call takes.
const LONGEST_LIST: u32 = 4096;

/// One call's size, and the entries of its list.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape {
    pub length: usize,
    pub entries: u32,
}

fn shapes(claim: &Capability) -> Vec<Shape> {
    let entry = u64::from(claim.alignment.max(8));
    let entries = u64::from(claim.max_list.min(LONGEST_LIST)).min(claim.max_size.min(LARGEST) / entry).max(1);
    let listed = entries * claim.min_size.div_ceil(entries).max(1).next_multiple_of(entry);
    let mut shapes: Vec<_> = [(1, 1), (LARGEST, 1), (listed, entries as u32)]
        .map(|(wanted, entries)| Shape { length: size_near(claim, wanted), entries })
        .into();
    shapes.dedup();
    shapes
}

/// Tries every claim of an operation in each of its shapes. One that cannot be tried does not stop the others.
pub(super) fn hold(
    rig: &mut Rig,
    operation: Operation,
    attempt: impl FnMut(&mut Rig, &Capability, Shape) -> Check,
) -> Check {
    hold_in(rig, operation, shapes, attempt)
}

/// As [`hold`], in shapes of the case's choosing.
pub(super) fn hold_in(
    rig: &mut Rig,
    operation: Operation,
    shapes: impl Fn(&Capability) -> Vec<Shape>,
    mut attempt: impl FnMut(&mut Rig, &Capability, Shape) -> Check,
) -> Check {
    let mut untried = Vec::new();
    for claim in claims(rig, operation)? {
        let Capability { source, destination, .. } = claim;
        rig.may_refuse = !source.is_host() || !destination.is_host();
        for shape @ Shape { length, entries } in shapes(&claim) {
            match attempt(rig, &claim, shape) {
                Ok(()) => rig.release_memory()?,
                Err(Verdict::Untried(why) | Verdict::NotApplicable(why)) => {
                    untried.push(format!("{source} to {destination}: {why}"));
                    break;
                }
                Err(Verdict::Failed(why)) => {
                    let call = format!("{length} bytes from {source} to {destination}, in a list of {entries}");
                    return Err(Verdict::Failed(format!("it claims {operation:?} for {call}, but {why}")));
                }
                Err(other) => return Err(other),
            }
        }
    }
    if untried.is_empty() { Ok(()) } else { Err(Verdict::Untried(untried.join("; "))) }
}

fn claims(rig: &Rig, operation: Operation) -> Check<Vec<Capability>> {
    let claims: Vec<_> = rig.sane_claims(operation).collect();
    applies_if(!claims.is_empty(), &format!("it does not claim {operation:?}"))?;
    Ok(claims)
}

/// A filled source and a destination, for one call.
struct Transfer {
    claim: Capability,
    bytes: Vec<u8>,
    from: Memory,
    to: Memory,
}

impl Transfer {
    fn new(rig: &mut Rig, claim: &Capability, Shape { length, entries }: Shape) -> Check<Transfer> {
        let (source, destination) = match claim.operation {
            Operation::PUT => ((NEAR, None), (rig.far(), Some(Registration::WRITE))),
            Operation::GET => ((rig.far(), Some(Registration::READ)), (NEAR, None)),
            Operation::COPY => ((NEAR, None), (NEAR, None)),
            _ => ((NEAR, None), (rig.far(), None)),
        };
        let from = Memory { entries, ..rig.provide(source.0, claim, claim.source, length, source.1)? };
        let to = Memory { entries, ..rig.provide(destination.0, claim, claim.destination, length, destination.1)? };
        let bytes = pattern(rig.next_serial(), length);
        rig.store(&from, &bytes)?;
        rig.store(&to, &vec![!bytes[0]; length])?;
        Ok(Transfer { claim: *claim, bytes, from, to })
    }

    /// Requires that the destination begins with the source's last `length` bytes.
    fn check(&self, rig: &mut Rig, length: usize) -> Check {
        let (arrived, sent) = (rig.load(&self.to)?, &self.bytes[self.bytes.len() - length..]);
        let first_wrong = || sent.iter().zip(&arrived).take_while(|(sent, arrived)| sent == arrived).count();
        require!(arrived.starts_with(sent), "the data is wrong from byte {} on", first_wrong());
        Ok(())
    }
}

/// Holds an operation on a link. `carry` answers how many bytes it has put in the destination.
fn hold_on_link(
    rig: &mut Rig,
    operation: Operation,
    carry: fn(&mut Rig, (End, End), &Transfer) -> Check<usize>,
) -> Check {
    claims(rig, operation)?;
    let ends = rig.connect()?;
    hold(rig, operation, |rig, claim, shape| {
        let transfer = Transfer::new(rig, claim, shape)?;
        let length = carry(rig, ends, &transfer)?;
        transfer.check(rig, length)
    })
}

/// [`Operation::REACH`] is no call, and needs none.
pub(super) fn every_claim_has_a_case(rig: &mut Rig) -> Check {
    for &Capability { operation, source, destination, .. } in &rig.device.capabilities {
        let is_on_host = source.admits(&Class::HOST) && destination.admits(&Class::HOST);
        let needs_host = [Operation::FRAMES, Operation::ATOMIC, Operation::MAP].contains(&operation);
        if !(Operation::FRAMES..=Operation::REACH).contains(&operation) || (needs_host && !is_on_host) {
            let claim = format!("operation {} ({operation:?}) from {source} to {destination}", operation.0);
            return Err(Verdict::Untried(format!("no case tries {claim}, which Laneway does not use")));
        }
    }
    Ok(())
}

/// Any one reservation may be short, and a link may grow with its traffic, but a busy one must reach the limit.
pub(super) fn frames_reach_their_limit(rig: &mut Rig) -> Check {
    let claims = rig.claims(Operation::FRAMES)?;
    let limit = claims.iter().map(|claim| size_near(claim, 1 << 20)).max().unwrap_or_default();
    let ((near, _), mut most) = (rig.connect()?, 0);
    for _ in 0..64 {
        most = most.max(rig.retry(NEAR, |rig| rig.try_send(near, limit, false))?);
        if most == limit {
            return rig.drain();
        }
        rig.flood(near, limit)?;
        rig.drain()?;
    }
    Err(Verdict::Failed(format!("it claims frames of {limit} bytes, but never has room for more than {most}")))
}

pub(super) fn bulk_data_keeps_its_limits(rig: &mut Rig) -> Check {
    hold_on_link(rig, Operation::BULK, |rig, (near, far), Transfer { claim, bytes, from, to }| {
        let sending = rig.send_holding(near, claim, 16, from, bytes)?;
        let due = bulk::arrival(rig, far)?.len();
        if due > 0 {
            rig.place(far, &to.part(0, due).cut(claim)).and_then(|placing| rig.succeed(placing))?;
        }
        rig.succeed(sending).map(|_| due)
    })
}

pub(super) fn offers_keep_their_limits(rig: &mut Rig) -> Check {
    hold_on_link(rig, Operation::OFFER, |rig, (near, far), Transfer { claim, bytes, from, to }| {
        let (offering, ticket) = rig.offer(near, claim, from)?;
        rig.fetch(far, claim, &ticket, to).and_then(|fetching| rig.succeed(fetching))?;
        rig.succeed(offering).map(|_| bytes.len())
    })
}

pub(super) fn puts_keep_their_limits(rig: &mut Rig) -> Check {
    hold_on_link(rig, Operation::PUT, |rig, (near, _), Transfer { claim, bytes, from, to }| {
        rig.access(near, claim, from, to).and_then(|putting| rig.succeed(putting))?;
        rig.flush(near).and_then(|flushing| rig.succeed(flushing)).map(|_| bytes.len())
    })
}

pub(super) fn gets_keep_their_limits(rig: &mut Rig) -> Check {
    hold_on_link(rig, Operation::GET, |rig, (near, _), Transfer { claim, bytes, from, to }| {
        rig.access(near, claim, to, from).and_then(|getting| rig.succeed(getting)).map(|_| bytes.len())
    })
}

pub(super) fn copies_keep_their_limits(rig: &mut Rig) -> Check {
    hold(rig, Operation::COPY, |rig, claim, shape| {
        let transfer = Transfer::new(rig, claim, shape)?;
        rig.copy(claim, &transfer.from, &transfer.to).and_then(|copying| rig.succeed(copying))?;
        transfer.check(rig, shape.length)
    })
}
