//! Posting operations of every kind.

use std::ops::Range;

use laneway_core::{AtomicOp, Endpoint, List, Message, Raw, Selector};

use crate::memory::{Memory, Place, Shape, noise};
use crate::requests::Kind;
use crate::run::Run;

/// The channel of tags that carries the puts' notifications.
pub const NOTICES: u64 = 3;

fn tag(channel: u64, number: usize) -> u64 {
    (channel + 1) << 32 | number as u64
}

fn selector(channel: u64) -> Selector {
    Selector::masked(tag(channel, 0), u64::MAX << 32)
}

impl Run<'_> {
    fn length(&mut self, longest: usize) -> usize {
        let scale = longest >> self.rng.u32(..6);
        if self.rng.u8(..20) == 0 { 0 } else { self.rng.usize(..=scale) }
    }

    pub fn form(&mut self) -> (Place, Shape) {
        let devices = self.setup.spec.engine.len() as u32;
        let place = if devices > 0 && self.rng.bool() { Place::Device(self.rng.u32(..devices)) } else { Place::Host };
        let shape = match self.rng.u8(..10) {
            _ if self.is_plain => Shape::Flat(0),
            0 => Shape::Flat(self.rng.usize(..64)),
            1 => Shape::List(self.rng.usize(1..5)),
            2 => Shape::List(self.rng.usize(5..40)),
            3 if place == Place::Host => Shape::Packed,
            _ => Shape::Flat(0),
        };
        tell!(self, "  in {place:?} {shape:?}");
        (place, shape)
    }

    /// Enters an operation with a payload.
    pub fn giving(&mut self, side: usize, kind: Kind, length: usize) -> usize {
        let (place, shape) = self.form();
        self.enter(side, kind, Some(Memory::holding(self.world, place, shape, noise(self.ops.len(), length))))
    }

    /// Enters an operation with room for one.
    pub fn taking(&mut self, side: usize, kind: Kind, length: usize) -> usize {
        let (place, shape) = self.form();
        let number = self.enter(side, kind, Some(Memory::blank(self.world, place, shape, length)));
        self.ops[number].is_ambushed = self.hazards.cancels && self.rng.u8(..3) == 0;
        number
    }

    /// Ranges with gaps between them, from `start` on.
    fn ranges(&mut self, start: u64, length: usize) -> Vec<Range<u64>> {
        let (count, length) = (if self.is_plain { 1 } else { [1, 1, 1, 3, 20][self.rng.usize(..5)] }, length as u64);
        (0..count).map(|at| start + at + length * at / count..start + at + length * (at + 1) / count).collect()
    }

    pub fn post_any(&mut self, side: usize) {
        let worker = self.sides[side].worker.clone();
        let Some(endpoint) = self.endpoint(side).map(|id| worker.endpoint(id)) else { return };
        let (channel, number) = (self.rng.usize(..3), self.ops.len());
        let (longest, channel) = (self.setup.channels[channel], channel as u64);
        let length = self.length(longest);
        if self.setup.is_tight && self.rng.u8(..200) == 0 {
            // This is more than a small cap and its reserves have room for, even by rendezvous.
            return (0..300).for_each(|_| _ = self.send_short(side, false));
        }
        match self.rng.u8(..30) {
            choice @ 0..5 => {
                let (send, tag) = (self.giving(side, Kind::Send { channel }, length), tag(channel, number));
                submit!(self, send, Packed, it => if choice == 0 { endpoint.send_synchronous(tag, it) } else { endpoint.send(tag, it) });
            }
            5 => self.receive(side, channel, length, None),
            6..8 => self.receive(side, channel, longest, Some(endpoint)),
            8 => self.receive(side, channel, longest, None),
            9 => self.receive(side, NOTICES, 0, None),
            10 => {
                worker.claim(selector(channel)).into_iter().for_each(|it| self.take(side, it.tag() as u32 as usize, it))
            }
            11 => self.send_active(side, length),
            12 => {
                let send = self.giving(side, Kind::SendLibrary, length);
                submit!(self, send, Packed, it => endpoint.send_library(number as u64, it));
                if self.rng.bool() {
                    self.receive_library(send);
                }
            }
            13..15 => submit!(self, self.giving(side, Kind::Write, length), Packed, it => endpoint.write(it)),
            15..17 => self.read(side, endpoint, length),
            17..20 => self.put(side, endpoint, length),
            20 => self.get_any(side, endpoint, length),
            21..23 => drop(self.add(side)),
            23 => self.flush(side),
            24 => self.copy(side, length),
            25 => self.get_and_flush(side, endpoint, length),
            26 => self.ask_and_answer(side),
            27 => self.burst(side, endpoint),
            _ => self.fence(side, endpoint),
        }
    }

    pub fn send_short(&mut self, side: usize, is_synchronous: bool) -> Option<usize> {
        let worker = self.sides[side].worker.clone();
        let endpoint = worker.endpoint(self.endpoint(side)?);
        let send = self.giving(side, Kind::Send { channel: 0 }, 1);
        let tag = tag(0, send);
        submit!(self, send, Packed, it => if is_synchronous { endpoint.send_synchronous(tag, it) } else { endpoint.send(tag, it) });
        Some(send)
    }

    fn send_active(&mut self, side: usize, length: usize) {
        let worker = self.sides[side].worker.clone();
        let Some(endpoint) = self.endpoint(side).map(|id| worker.endpoint(id)) else { return };
        let number = self.ops.len();
        let header = [&number.to_le_bytes(), noise(number, self.length(self.setup.channels[1]))].concat();
        submit!(self, self.giving(side, Kind::SendActive, length), Packed, it => endpoint.send_active(1, &header, it));
    }

    /// The peer answers a message at once, and its sender finds the answer together with the send's end.
    fn ask_and_answer(&mut self, side: usize) {
        let Some(send) = self.send_short(side, true) else { return };
        self.receive(1 - side, 0, self.setup.channels[0], None);
        self.sides[side].nap = 40;
        if (0..20).any(|_| (self.step(), self.ops[send].received_at.is_some()).1) {
            self.send_active(1 - side, 0);
        }
    }

    pub fn add(&mut self, side: usize) -> Option<usize> {
        let (worker, fetches) = (self.sides[side].worker.clone(), self.rng.bool());
        let endpoint = worker.endpoint(self.endpoint(side)?);
        let (add, number) = (
            if fetches { Endpoint::fetch_atomic } else { Endpoint::atomic },
            self.enter(side, Kind::Add { fetches }, None),
        );
        self.watch_plain(number, add(endpoint, &self.sides[1 - side].counter.remote, 0, AtomicOp::Add(1_u64)));
        Some(number)
    }

    pub fn flush(&mut self, side: usize) {
        let (worker, Some(id)) = (self.sides[side].worker.clone(), self.endpoint(side)) else { return };
        let number = self.enter(side, Kind::Flush, None);
        let request = if self.rng.u8(..4) == 0 { worker.flush() } else { worker.endpoint(id).flush() };
        self.watch_plain(number, request);
    }

    /// Many short accesses with no poll between them, which the core joins.
    fn burst(&mut self, side: usize, endpoint: Endpoint) {
        let puts = self.rng.u8(..=4);
        for _ in 0..self.rng.usize(5..30) {
            let length = self.rng.usize(..300);
            self.is_plain = self.rng.u8(..8) > 0;
            if self.rng.u8(..4) < puts {
                self.put(side, endpoint, length)
            } else {
                self.get_any(side, endpoint, length)
            }
        }
        self.is_plain = false;
    }

    fn get_any(&mut self, side: usize, endpoint: Endpoint, length: usize) {
        let (start, window) = (self.rng.u64(..1000), self.rng.usize(..self.sides[side].windows.len()));
        let ranges = self.ranges(start, length);
        self.get(side, endpoint, Kind::Get { window, ranges: ranges.clone() }, window, &ranges);
    }

    /// Lets gets go unobserved, and trusts the flush behind them, as NIXL does.
    fn get_and_flush(&mut self, side: usize, endpoint: Endpoint, length: usize) {
        // An earlier flush that ends later would be the one to report the failure.
        if self.pending().any(|(_, op)| op.side == side && op.kind.is_barrier()) {
            return;
        }
        let (is_denied, window) =
            (self.hazards.denials && self.rng.bool(), self.rng.usize(..self.sides[side].windows.len()));
        let (length, target) = (if is_denied { 100 } else { length }, &self.sides[1 - side]);
        let remote = if is_denied { &target.revoked } else { &target.windows[window] }.remote.clone();
        let (ranges, (place, _)) = (self.ranges(0, length), self.form());
        let sink = Memory::blank(self.world, place, Shape::Flat(0), length);
        self.done.denials |= is_denied;
        if self.rng.bool() {
            endpoint.get_list(&remote, &ranges, sink.parts()[0]).detach();
        } else {
            for (range, at) in ranges.iter().zip(0..) {
                let address = sink.address().wrapping_add((range.start - at) as usize);
                // SAFETY: the run keeps the sink until a flush has succeeded, or the worker has gone.
                let part = unsafe { Raw::new(address, (range.end - range.start) as usize) };
                self.let_go(side, endpoint.get(&remote, range.start, part));
            }
        }
        let number = self.enter(side, Kind::FlushOfGet { window, ranges: (!is_denied).then_some(ranges) }, Some(sink));
        self.watch_plain(number, endpoint.flush());
    }

    /// Fences, and then gets back what the endpoint's last put wrote.
    fn fence(&mut self, side: usize, endpoint: Endpoint) {
        tell!(self, "side {side} fences");
        if let Err(error) = endpoint.fence() {
            return assert!(self.done.losses && self.done.explain(&error, false), "a fence failed: {error:?}");
        }
        let own = self.ops.iter().enumerate().rev().filter(|(_, op)| op.endpoint == self.sides[side].endpoint);
        let last = own.filter(|(_, op)| op.side == side).find_map(|(put, op)| match &op.kind {
            Kind::Put { window, ranges } => Some((put, *window, ranges.clone())),
            _ => None,
        });
        if let Some((put, window, ranges)) = last {
            self.get(side, endpoint, Kind::GetBack { put }, window, &ranges);
        }
    }

    fn get(&mut self, side: usize, endpoint: Endpoint, kind: Kind, window: usize, ranges: &[Range<u64>]) {
        let length = ranges.iter().map(|range| (range.end - range.start) as usize).sum();
        let remote = self.sides[1 - side].windows[window].remote.clone();
        submit!(self, self.taking(side, kind, length), Unpacked, it => match ranges {
            [one] => endpoint.get(&remote, one.start, it),
            _ => endpoint.get_list(&remote, ranges, it),
        });
    }

    /// Every put has a place of its own.
    fn put(&mut self, side: usize, endpoint: Endpoint, length: usize) {
        let window = self.rng.usize(..self.sides[side].windows.len());
        let ranges = self.ranges(self.sides[1 - side].windows[window].used, length);
        let target = &mut self.sides[1 - side].windows[window];
        let Some(end) = ranges.last().map(|range| range.end).filter(|&end| end <= target.remote.length()) else {
            return;
        };
        target.used = end.next_multiple_of(1 << self.rng.u32(..7));
        let (remote, notifies) = (target.remote.clone(), !self.is_plain && self.rng.u8(..3) == 0);
        let number = self.giving(side, Kind::Put { window, ranges: ranges.clone() }, length);
        submit!(self, number, Packed, it => match &ranges[..] {
            [one] if notifies => endpoint.put_notify(&remote, one.start, it, tag(NOTICES, number)),
            [one] => endpoint.put(&remote, one.start, it),
            _ => endpoint.put_list(&remote, &ranges, it),
        });
    }

    fn copy(&mut self, side: usize, length: usize) {
        let (worker, number) = (self.sides[side].worker.clone(), self.ops.len());
        let [from, to] = [self.form(), self.form()];
        let source = Memory::holding(self.world, from.0, from.1, noise(number, length));
        let sink = Memory::blank(self.world, to.0, to.1, length);
        let request = worker.copy(List::new(source.parts()), List::new(sink.parts()));
        self.enter(side, Kind::Copy, Some(sink));
        self.ops[number].source = Some(source);
        self.watch(number, request);
    }

    fn receive(&mut self, side: usize, channel: u64, capacity: usize, from: Option<Endpoint>) {
        let (worker, number) =
            (self.sides[side].worker.clone(), self.taking(side, Kind::Receive { channel }, capacity));
        submit!(self, number, Unpacked, it => match from {
            Some(endpoint) => endpoint.receive(selector(channel), it),
            None => worker.receive(selector(channel), it),
        });
    }

    fn receive_library(&mut self, send: usize) {
        let side = 1 - self.ops[send].side;
        let (worker, number) =
            (self.sides[side].worker.clone(), self.taking(side, Kind::ReceiveLibrary { send }, self.ops[send].length));
        submit!(self, number, Unpacked, it => worker.receive_library(send as u64, it));
    }

    fn read(&mut self, side: usize, endpoint: Endpoint, length: usize) {
        let is_exact = !self.is_over && self.rng.bool();
        submit!(self, self.taking(side, Kind::Read, length), Unpacked, it => if is_exact { endpoint.read_exact(it) } else { endpoint.read(it) });
    }

    fn take(&mut self, side: usize, send: usize, message: Message) {
        assert_eq!(message.length(), self.ops[send].length);
        submit!(self, self.taking(side, Kind::Take { send }, message.length()), Unpacked, it => message.receive(it));
    }

    /// `earlier_ends` of this step's were reported before it.
    pub fn receive_active(&mut self, side: usize, message: Message, earlier_ends: usize) {
        let (number, rest) = message.header().split_first_chunk().unwrap();
        let send = usize::from_le_bytes(*number);
        assert!(rest == noise(send, rest.len()), "{send} has the wrong header");
        self.check_causes(send, earlier_ends);
        self.check_order(self.sides[side].last_active, send);
        self.sides[side].last_active = Some(send);
        self.take(side, send, message);
    }

    /// Receives the messages that wait, and keeps a read posted while a stream may hold more. Says whether it posted.
    pub fn take_leftovers(&mut self) -> bool {
        let posted = self.ops.len();
        for side in 0..2 {
            let (worker, endpoint) = (self.sides[side].worker.clone(), self.endpoint(side));
            for channel in 0..=NOTICES {
                while let Some(probe) = worker.probe(selector(channel)) {
                    self.receive(side, channel, probe.length, None);
                }
            }
            let is_writing = self.pending().any(|(_, op)| op.side != side && op.kind == Kind::Write);
            let is_reading = self.pending().any(|(_, op)| op.side == side && op.kind == Kind::Read);
            // What is unread counts against the cap, and may hold a sender up.
            let has_more = |&id: &_| is_writing || self.lacks_of_stream(side) || worker.endpoint(id).readable() > 0;
            if let Some(id) = endpoint.filter(|_| !is_reading).filter(has_more) {
                self.read(side, worker.endpoint(id), self.setup.channels[2]);
            }
        }
        for send in 0..posted {
            let op = &self.ops[send];
            let is_owed = op.kind == Kind::SendLibrary && !op.is_settled && op.error().is_none();
            if is_owed && !self.pending().any(|(_, op)| op.kind == Kind::ReceiveLibrary { send }) {
                self.receive_library(send);
            }
        }
        self.ops.len() > posted
    }
}
