//! The host that cases drive. It remembers what was posted, and checks every event against that.

mod devices;
mod events;
mod frames;
mod links;
mod memory;
mod operations;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::host::{Domain, Port};
use laneway_plugin_api::{Armed, Capability, Class, Code, Device, Error, LinkId, Operation, Result, Token};
use rustix::event::{PollFd, PollFlags, Timespec};

pub(crate) use links::{End, Link};
pub(crate) use memory::{Memory, pattern};

use crate::report::{Check, applies_if, require};
use crate::{Subject, Verdict};

/// The side that connects, and a memory engine's only one.
pub(crate) const NEAR: usize = 0;

/// One port, as if in a process of its own.
pub(crate) struct Side {
    port: Option<Port>,
    pub(crate) domain: Arc<Domain>,
    /// Whether it goes without polls, like a process that is computing.
    pub(crate) stalled: bool,
    /// Set while it is armed, with its deadline.
    asleep: Option<Option<Instant>>,
    polls: u64,
    live_links: HashMap<LinkId, End>,
    /// The data of the last poll's frames, and a copy of each.
    borrowed: Vec<(Bytes, Vec<u8>)>,
}

pub(crate) struct Rig {
    /// Two, or one for a memory engine and for a transport that reaches only its own port.
    pub(crate) sides: Vec<Side>,
    /// Dropped after the ports, so that no failed case leaves an operation with freed memory.
    arena: memory::Arena,
    /// The memory engines that help, once they are needed. Their memory outlasts its registrations in the arena.
    engines: Option<Vec<Rig>>,
    pub(crate) device: Device<Arc<Domain>>,
    pub(crate) is_transport: bool,
    pub(crate) listens: bool,
    /// Whether a side is polled only when its arm step, its descriptor or its deadline says so.
    pub(crate) sleeps: bool,
    /// Whether a refusal leaves a claim untried, and is no failure: two devices need not reach each other.
    pub(crate) may_refuse: bool,
    links: Vec<Link>,
    /// The side and link of each pending operation.
    pending: HashMap<Token, (usize, Option<End>)>,
    outcomes: HashMap<Token, Result<u64>>,
    /// Makes tokens, heads and data differ.
    serial: u64,
    subject: Subject,
}

impl Side {
    fn open(device: &Device<Arc<Domain>>) -> Check<Side> {
        let domain = device.domain.clone().map_err(|why| Verdict::Failed(format!("the device is unusable: {why}")))?;
        let port = Some(domain.open_port()?);
        Ok(Side {
            port,
            domain,
            stalled: false,
            asleep: None,
            polls: 0,
            live_links: HashMap::new(),
            borrowed: Vec::new(),
        })
    }

    /// The port, for a call that wakes it.
    pub(crate) fn port(&mut self) -> Check<&mut Port> {
        self.asleep = None;
        self.port.as_mut().ok_or_else(|| Verdict::Failed("the case used a port that it had closed".into()))
    }

    /// Ends the port with whatever links it has, as an exit would.
    pub(crate) fn close(&mut self) {
        self.borrowed.clear();
        self.port = None;
    }

    /// Arms the port unless it is asleep, and tells whether a worker would now poll it.
    pub(crate) fn is_roused(&mut self) -> Check<bool> {
        if self.asleep.is_none() {
            let Armed::Asleep(wait) = self.port()?.arm()? else { return Ok(true) };
            self.asleep = Some(wait.and_then(|wait| Instant::now().checked_add(wait)));
        }
        let readable = self.port.as_ref().and_then(Port::descriptor).is_some_and(|descriptor| {
            rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        });
        Ok(readable || self.asleep.flatten().is_some_and(|deadline| deadline <= Instant::now()))
    }
}

impl Rig {
    /// Runs a case on fresh ports.
    pub(crate) fn run(subject: &Subject, case: fn(&mut Rig) -> Check) -> Verdict {
        let checked = Rig::open(subject).and_then(|mut rig| {
            case(&mut rig)?;
            rig.idle()?;
            rig.arena.check_margins()
        });
        checked.err().unwrap_or(Verdict::Passed)
    }

    fn open(subject: &Subject) -> Check<Rig> {
        let device = subject.discover()?;
        let mut sides = vec![Side::open(&device)?];
        if subject.plugin.is_transport() {
            let mut far = Side::open(&subject.discover()?)?;
            if sides[NEAR].port()?.reaches(far.port()?.address()).is_ok() {
                sides.push(far);
            }
        }
        Ok(Rig {
            sides,
            arena: memory::Arena::default(),
            engines: None,
            device,
            is_transport: subject.plugin.is_transport(),
            listens: subject.plugin.listens(),
            sleeps: false,
            may_refuse: false,
            links: Vec::new(),
            pending: HashMap::new(),
            outcomes: HashMap::new(),
            serial: 0,
            subject: subject.clone(),
        })
    }

    /// The side that accepts.
    pub(crate) fn far(&self) -> usize {
        self.sides.len() - 1
    }

    /// Ends a case that needs two ports if there is one.
    pub(crate) fn needs_two_sides(&self) -> Check {
        applies_if(self.is_transport, "it is no transport")?;
        applies_if(self.sides.len() == 2, "its ports reach only themselves")
    }

    /// The device's capabilities for an operation, without those that a host drops.
    pub(crate) fn sane_claims(&self, operation: Operation) -> impl Iterator<Item = Capability> {
        self.device.capabilities.iter().copied().filter(move |claim| claim.operation == operation && claim.is_sane())
    }

    /// Those on ordinary memory. Ends the case if there are none.
    pub(crate) fn claims(&self, operation: Operation) -> Check<Vec<Capability>> {
        let serves = |claim: &Capability| claim.source.admits(&Class::HOST) && claim.destination.admits(&Class::HOST);
        let claims: Vec<_> = self.sane_claims(operation).filter(serves).collect();
        applies_if(!claims.is_empty(), &format!("it does not claim {operation:?} on host memory"))?;
        Ok(claims)
    }

    /// The first of [`Rig::claims`].
    pub(crate) fn claim(&self, operation: Operation) -> Check<Capability> {
        Ok(self.claims(operation)?[0])
    }

    /// Polls until something holds. No side is polled twice without a look in between.
    pub(crate) fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Rig) -> Check<bool>) -> Check {
        let (start, patience) = (Instant::now(), self.subject.patience);
        while !holds(self)? {
            let broken = || self.links.iter().find_map(|link| link.down.as_ref());
            let hint = || broken().map(|why| format!("; a link is down: {why}")).unwrap_or_default();
            require!(start.elapsed() < patience, "waited {patience:?} in vain for {what}{}", hint());
            self.step()?;
        }
        Ok(())
    }

    /// Repeats a call that answers `None` for busy, each time after its side has been polled.
    pub(crate) fn retry<T>(&mut self, side: usize, mut call: impl FnMut(&mut Rig) -> Check<Option<T>>) -> Check<T> {
        let (mut answer, mut tried_at) = (None, None);
        self.until("room after a busy answer", |rig| {
            let polls = Some(rig.sides[side].polls);
            if std::mem::replace(&mut tried_at, polls) != polls {
                answer = call(rig)?;
            }
            Ok(answer.is_some())
        })?;
        answer.ok_or_else(|| Verdict::Failed("a call stayed busy".into()))
    }

    /// Polls for a while, so that an event that should not come has its chance.
    pub(crate) fn idle(&mut self) -> Check {
        (0..64).try_for_each(|_| self.step())
    }

    pub(crate) fn step(&mut self) -> Check {
        (self.subject.pulse)();
        for at in 0..self.sides.len() {
            let side = &mut self.sides[at];
            if side.port.is_some() && !side.stalled && (!self.sleeps || side.is_roused()?) {
                self.poll(at)?;
            }
        }
        Ok(())
    }

    /// The verdict on a call or an operation that failed.
    pub(crate) fn judge(&self, error: Error) -> Verdict {
        let is_refusal = matches!(error.code(), Code::RefusedBuffer | Code::RefusedClasses);
        if is_refusal && self.may_refuse { Verdict::Untried(format!("it was refused: {error}")) } else { error.into() }
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
