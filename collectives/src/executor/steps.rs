//! Taking one step of a schedule.
//!
//! All the `unsafe` here rests on three facts. A run's areas are valid until it ends; it ends only once none of its
//! requests is under way; and a schedule keeps within its areas, and never has a step write what another is using.

use std::{ptr, slice};

use laneway::{Buffer, Outcome, Raw, Request, RequestId};

use super::flag::Flag;
use super::mapped::Mapping;
use super::peers::Peers;
use super::programs::Program;
use super::{Site, arithmetic};
use crate::schedule::{Action, Mapped, NOTE, Shown, Span, Step, WINDOW};

/// How a step went. Boxed, so that success is one word.
type Stepped = Result<(), Box<laneway::Error>>;

/// Where a run is in its schedule.
pub(super) struct Cursor {
    tag: u64,
    /// The address of each [`Area`](crate::schedule::Area).
    pub areas: [*mut u8; 5],
    /// How many steps have started, and the set of those that are under way.
    pub next: usize,
    pub busy: u64,
    /// The ranks that had asked for a message as it raised its flag.
    askers: u64,
    /// Somebody may yet wait for it, and so it stops at a flag that is not raised, rather than ask for a message.
    pub may_stop: bool,
    /// Other ranks' devices may work on its buffers.
    pub has_opened_buffers: bool,
    /// By bit, the step and its request.
    requests: Vec<(usize, RequestId)>,
    /// Room for a step's use.
    operands: Vec<*const u8>,
}

impl Default for Cursor {
    fn default() -> Cursor {
        let (tag, next, busy, askers, may_stop, has_opened_buffers, requests, operands) = Default::default();
        Cursor {
            tag,
            areas: [ptr::null_mut(); 5],
            next,
            busy,
            askers,
            may_stop,
            has_opened_buffers,
            requests,
            operands,
        }
    }
}

/// A run's view of its group.
pub(super) struct Setting<'a> {
    pub site: Site<'a>,
    pub peers: &'a mut Peers,
    pub mapping: &'a mut Mapping,
    pub program: &'a Program,
    pub group: u64,
    pub rank: usize,
    /// Which run it is.
    pub at: usize,
}

impl Cursor {
    /// Goes to the start of the group's collective with this number.
    #[inline(always)]
    pub fn rewind(&mut self, Program { schedule, tag, .. }: &Program, number: u64) {
        let bits = schedule.steps.len().min(WINDOW);
        if self.requests.len() < bits {
            self.requests.resize(bits, Default::default());
        }
        (self.tag, self.next, self.may_stop, self.has_opened_buffers) = (tag.wrapping_add(number), 0, true, false);
    }

    pub fn under_way(&self) -> impl Iterator<Item = (usize, RequestId)> {
        self.requests.iter().enumerate().filter(|(bit, _)| self.busy & (1 << bit) != 0).map(|(_, &entry)| entry)
    }

    #[inline(always)]
    fn address(&self, span: Span) -> *mut u8 {
        self.areas[span.area as usize].wrapping_add(span.start)
    }

    #[inline(always)]
    fn raw(&self, setting: &Setting, span: Span) -> Raw {
        let (address, length) = (self.address(span), span.length);
        let is_on_device = setting.program.schedule.call.is_on_device;
        // SAFETY: see the top of the file.
        unsafe { if is_on_device { Raw::new(address, length) } else { Raw::host(address, length) } }
    }

    #[inline(always)]
    fn flag(&self, slot: Span, turn: usize) -> Flag {
        // SAFETY: a group keeps its segment until it has been dropped and its runs have ended.
        unsafe { Flag::new(self.address(slot), self.tag, turn) }
    }

    /// The flag at which it stops, unless that is raised, if this action is the next.
    #[inline(always)]
    pub fn stop(&self, action: &Action) -> Option<Flag> {
        match *action {
            Action::Await { slot, turn, .. } if self.may_stop => Some(self.flag(slot, turn)),
            _ => None,
        }
    }

    /// Goes past the flags that are raised, and says whether there were any. In so short a loop, their cache misses overlap.
    #[inline(always)]
    pub fn pass_raised_flags(&mut self, steps: &[Step]) -> bool {
        let is_raised = |step: &&Step| match step.action {
            Action::Await { slot, turn, .. } => step.after & self.busy == 0 && self.flag(slot, turn).is_raised(),
            _ => false,
        };
        let passed = steps[self.next..].iter().take_while(is_raised).count();
        self.next += passed;
        passed > 0
    }

    /// The tag of its messages from a rank.
    #[inline(always)]
    fn tag_from(&self, rank: usize) -> u64 {
        self.tag.wrapping_add((rank as u64) << 47)
    }

    /// Starts the next step.
    #[inline(always)]
    pub fn take_step(&mut self, setting: &mut Setting, action: &Action) -> Stepped {
        let Program { schedule, combine, .. } = setting.program;
        self.next += 1;
        match *action {
            Action::Send { to, from } => return self.send(setting, to, from),
            Action::Receive { from, into } => return self.receive(setting, from, into),
            Action::Copy { from, into } if schedule.call.is_on_device => {
                return self.copy_on_device(setting, from, into);
            }
            Action::Combine { left, right, into } if schedule.call.is_on_device => {
                return self.combine_on_device(setting, [left, right, into]);
            }
            // SAFETY: see the top of the file.
            Action::Copy { from, into } => unsafe {
                arithmetic::copy(self.address(from), self.address(into), into.length)
            },
            // SAFETY: see the top of the file. Spans begin at whole elements of aligned areas.
            Action::Combine { left, right, into } => unsafe {
                combine(&[self.address(left), self.address(right)], self.address(into), into.length);
            },
            Action::Fold { shown, own, into } => {
                let (first, own_address) = (self.address(shown.first), self.address(own));
                let operand =
                    |rank| if rank == shown.own { own_address } else { first.wrapping_add(rank * shown.stride) };
                self.operands.clear();
                self.operands.extend((0..shown.size).map(|rank| operand(rank).cast_const()));
                // SAFETY: as above.
                unsafe { combine(&self.operands, self.address(into), into.length) };
            }
            Action::Raise { slot, turn, others } => {
                self.askers = self.flag(slot, turn).raise();
                self.next += if self.askers == 0 { others } else { 0 };
            }
            Action::Wake { to, bit } if self.askers & 1 << bit != 0 => return self.send(setting, to, Span::EMPTY),
            Action::Await { from, bit, slot, turn } if self.flag(slot, turn).ask(bit) => {
                return self.receive(setting, from, Span::EMPTY);
            }
            Action::Wake { .. } | Action::Await { .. } => {}
            // SAFETY: see the top of the file. A cell begins a cache line.
            Action::Note { cell, length, is_in_cell } => unsafe {
                self.address(cell).cast::<u64>().write((length as u64) << 1 | u64::from(is_in_cell));
            },
            Action::Take { from, cell, into } => return self.take(setting, from, cell, into),
            Action::Mapped(step) => return self.take_mapped_step(setting, step),
        }
        Ok(())
    }

    #[inline(never)]
    fn take(&mut self, setting: &mut Setting, from: usize, cell: Span, into: Span) -> Stepped {
        // SAFETY: see the top of the file. A cell begins a cache line.
        let note = unsafe { self.address(cell).cast::<u64>().read_volatile() };
        let block = Span { start: cell.start + NOTE, length: into.length, ..cell };
        if note >> 1 != into.length as u64 {
            Err(laneway::Error::Truncated { length: (note >> 1) as usize, capacity: into.length }.into())
        } else if note & 1 == 0 || NOTE + into.length > cell.length {
            self.receive(setting, from, into)
        } else if setting.program.schedule.call.is_on_device {
            self.copy_on_device(setting, block, into)
        } else {
            // SAFETY: see the top of the file. The block lies within its cell.
            unsafe { arithmetic::copy(self.address(block), self.address(into), into.length) };
            Ok(())
        }
    }

    #[inline(never)]
    fn take_mapped_step(&mut self, setting: &mut Setting, step: Mapped) -> Stepped {
        let (worker, call) = (setting.site.worker, &setting.program.schedule.call);
        let read = |Shown { first, stride, size, .. }| {
            let start = self.address(first);
            // SAFETY: see the top of the file. Nobody writes what has been shown until the next meeting.
            (0..size).map(move |rank| unsafe { slice::from_raw_parts(start.add(rank * stride), first.length) })
        };
        match step {
            Mapped::Open { input, output, card } => {
                let buffers = [input, output].map(|span| (self.address(span), span.length));
                self.has_opened_buffers = true;
                // SAFETY: see the top of the file. The run does not end before they are closed.
                unsafe {
                    setting.mapping.open(
                        worker.context(),
                        buffers,
                        slice::from_raw_parts_mut(self.address(card), card.length),
                    )
                };
            }
            Mapped::Reach { cards, verdict } => {
                let verdict = self.address(verdict).expose_provenance();
                // SAFETY: see the top of the file. It is called before this step ends.
                let say = move |can: bool| unsafe {
                    ptr::with_exposed_provenance_mut::<u8>(verdict).write(can.into());
                    Ok(())
                };
                return match setting.mapping.reach(worker, call, cards.own, read(cards)) {
                    Ok(trial) => self.follow_with(setting, trial, move |outcome| say(outcome.is_ok())),
                    Err(can) => say(can),
                };
            }
            Mapped::Decide { verdicts, skipped } => {
                let is_possible = read(verdicts).all(|verdict| verdict == [1]);
                setting.mapping.decide(is_possible);
                self.next += if is_possible { 0 } else { skipped };
            }
            Mapped::Reduce { start, length, to } => {
                if let Some((request, length)) = setting.mapping.reduce(worker, call, [start, length], to) {
                    return self.follow(setting, Span { length, ..Span::EMPTY }, request);
                }
            }
            Mapped::Skip(steps) => self.next += steps,
        }
        Ok(())
    }

    #[inline(never)]
    fn send(&mut self, setting: &mut Setting, to: usize, from: Span) -> Stepped {
        let peer = setting.peers.endpoint(setting.site.worker, to)?;
        self.follow(
            setting,
            from,
            peer.send_in_group(setting.group, self.tag_from(setting.rank), self.raw(setting, from)),
        )
    }

    #[inline(never)]
    fn receive(&mut self, setting: &mut Setting, from: usize, into: Span) -> Stepped {
        let (worker, tag, raw) = (setting.site.worker, self.tag_from(from), self.raw(setting, into));
        let request = match setting.peers.endpoint(worker, from) {
            Ok(peer) => peer.receive_library(tag, raw),
            // The peer may have done its part and left, before this rank had any need to connect.
            Err(cause) => Some(worker.receive_library(tag, raw)).filter(Request::is_done).ok_or(cause)?,
        };
        self.follow(setting, into, request)
    }

    #[inline(never)]
    fn copy_on_device(&mut self, setting: &Setting, from: Span, into: Span) -> Stepped {
        self.follow(setting, into, setting.site.worker.copy(self.raw(setting, from), self.raw(setting, into)))
    }

    #[inline(never)]
    fn combine_on_device(&mut self, setting: &Setting, spans: [Span; 3]) -> Stepped {
        let (call, [left, right, into]) = (&setting.program.schedule.call, spans.map(|span| self.raw(setting, span)));
        self.follow(setting, spans[2], setting.site.worker.reduce(call.reduce(), call.element, left, right, into))
    }

    /// Sees to its end the request of the newest step, which must move all of `span`.
    #[inline(always)]
    fn follow<B: Buffer + Send + 'static>(&mut self, setting: &Setting, span: Span, request: Request<B>) -> Stepped {
        let length = span.length;
        self.follow_with(setting, request, move |outcome| check(outcome, length))
    }

    #[inline(always)]
    fn follow_with<B: Buffer + Send + 'static>(
        &mut self,
        setting: &Setting,
        request: Request<B>,
        judge: impl FnOnce(Outcome<B>) -> Stepped + Send + 'static,
    ) -> Stepped {
        let (at, step) = (setting.at, self.next - 1);
        if request.is_done() {
            return judge(request.wait());
        }
        let executor = setting.site.executor.clone();
        self.requests[step % WINDOW] = (step, request.id());
        self.busy |= 1 << (step % WINDOW);
        request.then(move |worker, outcome| {
            executor.react(worker, |state, site| {
                state.runs[at].cursor.busy &= !(1 << (step % WINDOW));
                match judge(outcome) {
                    Ok(()) => state.advance(site, at),
                    Err(cause) => state.step_has_failed(site, at, step, &cause),
                }
            });
        });
        Ok(())
    }
}

/// A message that is too short is as wrong as one that is too long, and is reported alike.
#[inline(always)]
fn check<B>(outcome: Outcome<B>, capacity: usize) -> Stepped {
    match outcome {
        Ok(done) if done.length == capacity => Ok(()),
        Ok(done) => Err(laneway::Error::Truncated { length: done.length, capacity }.into()),
        Err(failed) => Err(failed.error.into()),
    }
}
