//! Doing harm.

use std::time::Duration;

use laneway_plugin_api::Code;
use laneway_sim::{Call, Fault};

use crate::memory::Memory;
use crate::requests::Op;
use crate::run::Run;
use crate::setup::Hazards;

const REFUSABLE: [Call; 8] =
    [Call::Offer, Call::Fetch, Call::Put, Call::Get, Call::Direct, Call::Register, Call::Allocate, Call::Copy];
const FAILING: [Call; 6] = [Call::Direct, Call::Grant, Call::Attach, Call::Register, Call::Allocate, Call::Copy];
const ON_LINKS: [Call; 10] = [
    Call::Connect,
    Call::Frame,
    Call::Bulk,
    Call::Place,
    Call::Offer,
    Call::Fetch,
    Call::Put,
    Call::Get,
    Call::Atomic,
    Call::Flush,
];

impl Run<'_> {
    pub fn do_harm(&mut self, side: usize) {
        let (hazards, world, spec) = (self.hazards, self.world, &self.setup.spec);
        let rail = &self.rng.choice(&spec.transport).unwrap().name;
        match self.rng.u8(..34) {
            0..8 if hazards.cancels => {
                let Some(&number) = self.rng.choice(self.pending.rchunks(8).next().unwrap_or_default()) else { return };
                self.done.cancels = true;
                self.cancel(number);
            }
            8 if hazards.pauses => self.sides[side].nap = self.rng.usize(..40),
            9 if hazards.pauses => {
                let device = self.rng.choice(&spec.engine).map(|it| &it.name).filter(|_| side == 0).unwrap_or(rail);
                tell!(self, "{device} pauses");
                world.pause(device);
            }
            10..12 if hazards.pauses => self.resume_all(),
            12..14 if hazards.pauses => self.pass_time(),
            14..18 if hazards.refusals => {
                let code = self.rng.choice([Code::RefusedBuffer, Code::RefusedBuffer, Code::RefusedClasses]).unwrap();
                self.done.refusals = true;
                self.refuse(&REFUSABLE, code);
            }
            18..20 if hazards.refusals => {
                let code = self.rng.choice([Code::Failed, Code::Exhausted]).unwrap();
                self.done.refusals = true;
                self.refuse(&FAILING, code);
            }
            20..23 if hazards.closes => self.close(side),
            23 if hazards.closes => self.part(),
            24..26 if hazards.departures => {
                self.done.departures = true;
                if hazards.closes && self.rng.bool() {
                    self.say_last_words(side);
                }
                // After a graceful close, a process may exit with no more ado and lose nothing.
                let has_closed = self.sides[side].last_close.is_some_and(|close| self.ops[close].has_succeeded());
                let may_exit = has_closed && self.pending().all(|(_, op)| op.side != side);
                self.replace(side, may_exit);
            }
            31.. if hazards.denials => self.raid(side),
            choice @ 26..31 if hazards.losses => {
                if !std::mem::replace(&mut self.done.losses, true) {
                    self.were_unmet = self.sides.each_ref().map(|side| !side.is_connected());
                }
                match choice {
                    26 => self.abort(side),
                    27 => self.replace(side, true),
                    28 => {
                        tell!(self, "{rail} is cut");
                        world.cut(rail);
                    }
                    _ => self.refuse(&ON_LINKS, Code::Failed),
                }
            }
            _ => {}
        }
    }

    pub fn cancel(&mut self, number: usize) {
        tell!(self, "{number} is cancelled");
        let op = &self.ops[number];
        self.sides[op.side].worker.cancel(op.request.unwrap());
    }

    /// A cancel at a random moment rarely finds a buffer half filled.
    pub fn spring_ambushes(&mut self) {
        let is_due = |op: &Op| op.is_ambushed && op.memory.as_ref().is_some_and(Memory::is_begun);
        for number in self.pending().filter(|(_, op)| is_due(op)).map(|(number, _)| number).collect::<Vec<_>>() {
            (self.ops[number].is_ambushed, self.done.cancels) = (false, true);
            self.cancel(number);
        }
    }

    /// A side sends and closes while its peer is away.
    fn say_last_words(&mut self, side: usize) {
        self.sides[1 - side].nap = 40;
        self.send_short(side, false);
        self.close(side);
        (0..20).for_each(|_| _ = self.step());
    }

    /// Both sides close, and have time to end their connection.
    fn part(&mut self) {
        (0..2).for_each(|side| self.close(side));
        (0..self.rng.usize(..60)).for_each(|_| _ = self.step());
    }

    /// Both sides connect at once and part with nothing sent, which leaves stragglers for their next connection.
    pub fn meet_briefly(&mut self) {
        (0..2).for_each(|side| _ = self.endpoint(side));
        (0..self.rng.usize(..40)).for_each(|_| _ = self.step());
        self.part();
    }

    /// A side is about to connect. Its first link may be accepted late, even after its connection has come and gone.
    pub fn tamper_with_accepts(&mut self) {
        match self.hazards.pauses.then(|| self.rng.u8(..3)) {
            Some(0) => {
                tell!(self, "the next accept is held");
                self.world.hold_next_accept();
            }
            Some(1) => {
                tell!(self, "accepts go on");
                self.world.release_accepts();
            }
            _ => {}
        }
    }

    fn abort(&mut self, side: usize) {
        let Some((id, _)) = self.sides[side].endpoint.take() else { return };
        tell!(self, "side {side} aborts");
        self.sides[side].worker.endpoint(id).abort();
        self.forget_puts(side);
        (self.sides[side].life, self.has_any_ended) = (self.sides[side].life + 1, true);
    }

    /// Long enough for each of the core's timers. A link that is dropped as silent is opened again only twice.
    fn pass_time(&mut self) {
        let is_long = self.absences < 1 && self.rng.u8(..3) == 0;
        self.absences += u8::from(is_long);
        let time = Duration::from_millis(if is_long { 3_600_000 } else { [6, 60, 260][self.rng.usize(..3)] });
        tell!(self, "{time:?} pass");
        self.clock.advance(time);
    }

    fn refuse(&mut self, calls: &[Call], code: Code) {
        let call = *self.rng.choice(calls).unwrap();
        let fault = if code != Code::Failed && self.rng.u8(..8) == 0 { Fault::all } else { Fault::next };
        let fault = fault(call, code).after(self.rng.u64(..3));
        let fault = if self.rng.bool() { fault.by_completion() } else { fault };
        tell!(self, "{fault:?}");
        self.world.refuse(fault);
    }

    fn resume_all(&self) {
        tell!(self, "every device resumes");
        self.world.release_accepts();
        let spec = &self.setup.spec;
        spec.transport.iter().chain(&spec.engine).for_each(|device| self.world.resume(&device.name));
    }

    pub fn stop_faults(&mut self) {
        tell!(self, "the faults stop");
        (self.hazards, self.is_over) = (Hazards::default(), true);
        self.world.clear_faults();
        self.resume_all();
        self.sides.iter_mut().for_each(|side| side.nap = 0);
        self.pending.clone().into_iter().for_each(|number| self.end_work(number, true));
    }
}
