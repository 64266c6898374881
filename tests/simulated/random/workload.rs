//! Posting operations of every kind.

use std::ops::Range;

use laneway::{AtomicOp, Endpoint, Selector};

use super::{CHANNELS, Kind, NOTICES, Op, REGION, Run};
use crate::memory::{Memory, Pending, Place, Shape, noise};
use crate::rig::ACTIVE;

fn tag(channel: u64, number: usize) -> u64 {
    (channel + 1) << 32 | number as u64
}

fn selector(channel: u64) -> Selector {
    Selector::masked(tag(channel, 0), u64::MAX << 32)
}

impl<'w> Run<'w> {
    /// A side's endpoint: a new one if it has none, or if the last has failed.
    pub(super) fn endpoint(&mut self, side: usize) -> Endpoint<'w> {
        if let Some(error) = self.sides[side].endpoint.and_then(Endpoint::error) {
            self.tell(format_args!("side {side} finds that its endpoint has failed: {error}"));
            assert!(self.hazards.losses, "an endpoint failed for no reason: {error:?}");
            self.close(side);
            self.sides[side].life += 1;
        }
        // A refused call fails a connect at once, and is used up by that.
        let mut tries = (0..20).map(|_| self.rig.workers[side].connect(&self.rig.workers[1 - side].address()));
        let is_final = |tried: &Result<_, _>| tried.is_ok() || !self.hazards.losses;
        *self.sides[side].endpoint.get_or_insert_with(|| tries.find(is_final).unwrap().unwrap())
    }

    pub(super) fn record(&mut self, side: usize, kind: Kind, memory: Option<Memory>, request: Pending<'w>) {
        let (number, length) = (self.ops.len(), memory.as_ref().map_or(0, |memory| memory.length));
        self.tell(format_args!("{number}: side {side} posts {kind:?} of {length} bytes"));
        self.ops.push(Op {
            side,
            kind,
            length,
            life: self.sides[side].life,
            is_before_any_end: !self.has_any_ended,
            request: Some(request),
            memory,
            ended: None,
            bytes: Vec::new(),
            is_settled: false,
        });
    }

    fn length(&mut self, longest: usize) -> usize {
        let scale = longest >> self.rng.u32(..7);
        if self.rng.u8(..20) == 0 { 0 } else { self.rng.usize(..=scale) }
    }

    fn form(&mut self) -> (Place, Shape) {
        let devices = self.spec.engine.len() as u32;
        let place = if devices > 0 && self.rng.bool() { Place::Device(self.rng.u32(..devices)) } else { Place::Host };
        let shape = match self.rng.u8(..8) {
            0 => Shape::Flat(self.rng.usize(..64)),
            1 => Shape::List(self.rng.usize(1..5)),
            2 => Shape::List(self.rng.usize(5..60)),
            3 if place == Place::Host => Shape::Packed,
            _ => Shape::Flat(0),
        };
        self.tell(format_args!("  in {place:?} {shape:?}"));
        (place, shape)
    }

    /// The payload of the next operation.
    fn source(&mut self, length: usize) -> Memory {
        let (place, shape) = self.form();
        Memory::holding(&self.rig.world, place, shape, noise(self.ops.len(), length))
    }

    fn sink(&mut self, length: usize) -> Memory {
        let (place, shape) = self.form();
        Memory::blank(&self.rig.world, place, shape, length)
    }

    /// Ranges with gaps between them, from `start` on.
    fn ranges(&mut self, start: u64, length: usize) -> Vec<Range<u64>> {
        let (count, length) = ([1, 1, 3, 40][self.rng.usize(..4)], length as u64);
        (0..count).map(|at| start + at + length * at / count..start + at + length * (at + 1) / count).collect()
    }

    pub(super) fn post_any(&mut self, side: usize) {
        let endpoint = self.endpoint(side);
        let (channel, number) = (self.rng.usize(..CHANNELS.len()), self.ops.len());
        let (length, channel) = (self.length(CHANNELS[channel]), channel as u64);
        match self.rng.u8(..20) {
            choice @ 0..5 => {
                let memory = self.source(length);
                let request = match choice {
                    0 => post!(from memory, |it| endpoint.send_synchronous(tag(channel, number), it)),
                    _ => post!(from memory, |it| endpoint.send(tag(channel, number), it)),
                };
                self.record(side, Kind::Send { channel }, Some(memory), request);
            }
            5 => self.receive(side, channel, length, None),
            6..8 => self.receive(side, channel, CHANNELS[channel as usize], Some(endpoint)),
            8 => self.receive(side, channel, CHANNELS[channel as usize], None),
            9 => self.receive(side, NOTICES, 0, None),
            10 => {
                let header = [&number.to_le_bytes(), noise(number, self.length(10_000))].concat();
                let memory = self.source(length);
                let request = post!(from memory, |it| endpoint.send_active(ACTIVE, &header, it));
                self.record(side, Kind::SendActive, Some(memory), request);
            }
            11..13 => {
                let memory = self.source(length);
                let request = post!(from memory, |it| endpoint.write(it));
                self.record(side, Kind::Write, Some(memory), request);
            }
            13 => self.read(side, length),
            14..16 => self.put(side, length),
            16 => {
                let (start, origin) = (self.rng.u64(..1000), self.rng.usize(..self.sides[side].origins.len()));
                let (ranges, memory) = (self.ranges(start, length), self.sink(length));
                let remote = &self.sides[1 - side].origins[origin].remote;
                let request = post!(into memory, |it| endpoint.get_list(remote, &ranges, it));
                self.record(side, Kind::Get { ranges }, Some(memory), request);
            }
            17 => self.add(side),
            18 => self.flush(side),
            _ => {
                self.tell(format_args!("side {side} fences"));
                endpoint.fence().unwrap();
            }
        }
    }

    pub(super) fn add(&mut self, side: usize) {
        let add = if self.rng.bool() { Endpoint::atomic } else { Endpoint::fetch_atomic };
        let request = add(self.endpoint(side), &self.sides[1 - side].counter.remote, 0, AtomicOp::Add(1_u64));
        self.record(side, Kind::Add, None, Box::new(request));
    }

    pub(super) fn flush(&mut self, side: usize) {
        let request = self.endpoint(side).flush();
        self.record(side, Kind::Flush, None, Box::new(request))
    }

    fn receive(&mut self, side: usize, channel: u64, capacity: usize, from: Option<Endpoint<'w>>) {
        let memory = self.sink(capacity);
        let request = match from {
            Some(endpoint) => post!(into memory, |it| endpoint.receive(selector(channel), it)),
            None => post!(into memory, |it| self.rig.workers[side].receive(selector(channel), it)),
        };
        self.record(side, Kind::Receive { channel }, Some(memory), request);
    }

    fn read(&mut self, side: usize, length: usize) {
        let (endpoint, memory) = (self.endpoint(side), self.sink(length));
        let request = match self.rng.bool() {
            true => post!(into memory, |it| endpoint.read(it)),
            false => post!(into memory, |it| endpoint.read_exact(it)),
        };
        self.record(side, Kind::Read, Some(memory), request);
    }

    /// Every put has a place of its own.
    fn put(&mut self, side: usize, length: usize) {
        let (endpoint, target) = (self.endpoint(side), self.rng.usize(..self.sides[side].targets.len()));
        let ranges = self.ranges(self.sides[1 - side].targets[target].used, length);
        let Some(end) = ranges.last().map(|range| range.end).filter(|&end| end <= REGION as u64) else { return };
        self.sides[1 - side].targets[target].used = end.next_multiple_of(1 << self.rng.u32(..7));
        let (memory, notice) = (self.source(length), tag(NOTICES, self.ops.len()));
        let remote = &self.sides[1 - side].targets[target].remote;
        let request = match &ranges[..] {
            [one] if self.rng.bool() => post!(from memory, |it| endpoint.put_notify(remote, one.start, it, notice)),
            [one] => post!(from memory, |it| endpoint.put(remote, one.start, it)),
            _ => post!(from memory, |it| endpoint.put_list(remote, &ranges, it)),
        };
        self.record(side, Kind::Put { target, ranges }, Some(memory), request);
    }

    pub(super) fn receive_active(&mut self, side: usize) {
        for message in self.rig.take_active(side) {
            let message = message.resume(&self.rig.workers[side]).unwrap();
            let (number, rest) = message.header().split_first_chunk().unwrap();
            let send = usize::from_le_bytes(*number);
            assert!(rest == noise(send, rest.len()), "{send} has the wrong header");
            assert_eq!(message.length(), self.ops[send].length);
            self.check_order(self.sides[side].last_active, send);
            self.sides[side].last_active = Some(send);
            let memory = self.sink(message.length());
            let request = post!(into memory, |it| message.receive(it));
            self.record(side, Kind::ReceiveActive { send }, Some(memory), request);
        }
    }

    /// Receives the messages that wait, and keeps a read posted while a stream may hold more. Says whether any waited.
    pub(super) fn take_leftovers(&mut self) -> bool {
        let mut has_taken = false;
        for side in 0..2 {
            self.endpoint(side);
            for channel in 0..=NOTICES {
                while let Some(probe) = self.rig.workers[side].probe(selector(channel)) {
                    self.receive(side, channel, probe.length, None);
                    has_taken = true;
                }
            }
            let is_writing = self.pending().any(|(_, op)| op.side != side && op.kind == Kind::Write);
            let is_reading = self.pending().any(|(_, op)| op.side == side && op.kind == Kind::Read);
            if !is_reading && (is_writing || self.lacks_of_stream(side)) {
                let (endpoint, memory) =
                    (self.endpoint(side), Memory::blank(&self.rig.world, Place::Host, Shape::Flat(0), 50_000));
                let request = post!(into memory, |it| endpoint.read(it));
                self.record(side, Kind::Read, Some(memory), request);
            }
        }
        has_taken
    }
}
