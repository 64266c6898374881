//! The hops that one piece takes.

use laneway_plugin_api::{Class, Operation};

use crate::planner::{End, Hop, Lane, Route, Stage};

#[derive(Clone, Copy)]
pub(super) struct Hops {
    pub source: Class,
    pub stage_out: Option<Stage>,
    pub operation: Operation,
    /// None if the payload is at the receiver already.
    pub lane: Option<Lane>,
    pub stage_in: Option<Stage>,
    /// The sender knows a piece's way only to the end of its lane, and has that class here.
    pub sink: Class,
}

impl Hops {
    pub fn of(route: &Route, lane: Option<Lane>, (source, sink): (Class, Class)) -> Hops {
        Hops { source, stage_out: route.stage_out, operation: route.operation, lane, stage_in: route.stage_in, sink }
    }

    pub fn offer(lane: Option<Lane>, (source, sink): (Class, Class)) -> Hops {
        Hops { source, stage_out: None, operation: Operation::OFFER, lane, stage_in: None, sink }
    }

    /// The classes that the lane reads and writes.
    pub fn on_lane(&self) -> (Class, Class) {
        (self.stage_out.map_or(self.source, |it| it.class), self.stage_in.map_or(self.sink, |it| it.class))
    }

    /// Whether the bytes follow a header on the lane.
    pub fn is_in_packet(&self) -> bool {
        matches!(self.operation, Operation::FRAMES | Operation::BULK)
    }

    /// The staging copy at an end.
    pub fn copy(&self, end: End) -> Option<Hop> {
        let (from, to) = self.on_lane();
        match end {
            End::Sender => self.stage_out.map(|it| Hop::Copy { end, device: it.device, from: self.source, to: from }),
            End::Receiver => self.stage_in.map(|it| Hop::Copy { end, device: it.device, from: to, to: self.sink }),
        }
    }

    /// The hop that has refused at an end: its staging copy, or else the lane.
    pub fn refuser(&self, end: End, staging: bool) -> Option<Hop> {
        let (from, to) = self.on_lane();
        let crossing = self.lane.map(|lane| Hop::Cross { lane, operation: self.operation, from, to });
        self.copy(end).filter(|_| staging).or(crossing).or(self.copy(End::Receiver))
    }
}
