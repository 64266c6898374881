//! Doing harm.

use std::time::Duration;

use laneway_plugin_api::Code;
use laneway_sim::{Call, Fault};

use super::{Kind, Run};

const REFUSABLE: [Call; 7] =
    [Call::Offer, Call::Fetch, Call::Put, Call::Get, Call::Register, Call::Allocate, Call::Copy];
const ON_LINKS: [Call; 9] =
    [Call::Connect, Call::Frame, Call::Bulk, Call::Place, Call::Offer, Call::Fetch, Call::Put, Call::Get, Call::Flush];

impl Run<'_> {
    pub(super) fn do_harm(&mut self, side: usize) {
        let (hazards, world) = (self.hazards, &self.rig.world);
        let rail = self.rng.choice(&self.spec.transport).unwrap().name.clone();
        match self.rng.u8(..24) {
            choice @ 0..10 if hazards.cancels => {
                let pending: Vec<_> = self.pending().map(|(number, _)| number).collect();
                let Some(&number) = self.rng.choice(pending.rchunks(8).next().unwrap_or_default()) else { return };
                self.tell(format_args!("{number} is {}", if choice < 7 { "cancelled" } else { "given a deadline" }));
                let (request, limit) = (self.ops[number].request.take().unwrap(), self.rng.u64(..2) * 300);
                self.ops[number].request = Some(if choice < 7 {
                    request.cancel();
                    request
                } else {
                    request.timeout(Duration::from_micros(limit))
                });
            }
            10 if hazards.pauses => self.sides[side].nap = self.rng.usize(..40),
            11 if hazards.pauses => {
                let device = self.rng.choice(&self.spec.engine).map(|it| it.name.clone()).filter(|_| side == 0);
                let device = device.unwrap_or(rail);
                self.tell(format_args!("{device} pauses"));
                world.pause(&device);
            }
            12..14 if hazards.pauses => self.resume_all(),
            14..18 if hazards.refusals => {
                let code = self.rng.choice([Code::RefusedBuffer, Code::RefusedBuffer, Code::RefusedClasses]).unwrap();
                self.refuse(&REFUSABLE, code);
            }
            18..21 if hazards.closes => self.close(side),
            21 if hazards.losses => {
                let Some(endpoint) = self.sides[side].endpoint.take() else { return };
                self.tell(format_args!("side {side} aborts"));
                endpoint.abort();
                self.forget_puts(side);
                (self.sides[side].life, self.has_any_ended) = (self.sides[side].life + 1, true);
            }
            22 if hazards.losses => {
                self.tell(format_args!("{rail} is cut"));
                world.cut(&rail);
            }
            23 if hazards.losses => self.refuse(&ON_LINKS, Code::Failed),
            _ => {}
        }
    }

    fn refuse(&mut self, calls: &[Call], code: Code) {
        let call = *self.rng.choice(calls).unwrap();
        let fault = if code != Code::Failed && self.rng.u8(..8) == 0 { Fault::all } else { Fault::next };
        let fault = fault(call, code).after(self.rng.u64(..4));
        let fault = if self.rng.bool() { fault.by_completion() } else { fault };
        self.tell(format_args!("{fault:?}"));
        self.rig.world.refuse(fault);
    }

    pub(super) fn close(&mut self, side: usize) {
        if let Some(endpoint) = self.sides[side].endpoint.take() {
            self.has_any_ended = true;
            self.forget_puts(side);
            self.record(side, Kind::Close, None, Box::new(endpoint.close()));
        }
    }

    fn resume_all(&self) {
        self.tell(format_args!("every device resumes"));
        self.spec.transport.iter().chain(&self.spec.engine).for_each(|device| self.rig.world.resume(&device.name));
    }

    pub(super) fn stop_faults(&mut self) {
        self.tell(format_args!("the faults stop"));
        self.rig.world.clear_faults();
        self.resume_all();
    }
}
