//! One payload from one side to the other, by any operation.

use std::cell::Cell;

use laneway::{Error, Region};
use laneway_sim::Call;

use crate::memory::{Memory, Pending, Place, Shape, assert_same, noise};
use crate::rig::{ACTIVE, Rig};

pub type Form = (Place, Shape);

pub const HOST: Form = (Place::Host, Shape::Flat(0));
pub const DEVICE: Form = (Place::Device(0), Shape::Flat(0));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum By {
    Tag,
    Active,
    Stream,
    Put,
    Get,
}

pub const EVERY_WAY: [By; 5] = [By::Tag, By::Active, By::Stream, By::Put, By::Get];

/// A tagged message, with its receive posted.
pub struct Transfer<'w> {
    pub send: Pending<'w>,
    pub receive: Pending<'w>,
    payload: Payload,
}

struct Payload {
    bytes: &'static [u8],
    source: Memory,
    sink: Memory,
}

impl Payload {
    fn new(rig: &Rig, from: Form, to: Form, length: usize) -> Payload {
        thread_local!(static SEED: Cell<usize> = const { Cell::new(0) });
        let bytes = noise(SEED.replace(SEED.get() + 1), length);
        let source = Memory::holding(&rig.world, from.0, from.1, bytes);
        Payload { bytes, source, sink: Memory::blank(&rig.world, to.0, to.1, length) }
    }
}

impl Rig {
    /// Starts a tagged message from `side`.
    pub fn start(&self, side: usize, from: Form, to: Form, length: usize) -> Transfer<'_> {
        let payload = Payload::new(self, from, to, length);
        let receive = post!(into payload.sink, |it| self.workers[1 - side].receive(0, it));
        Transfer { send: post!(from payload.source, |it| self.connect(side).send(0, it)), receive, payload }
    }

    /// Requires that a transfer succeeds, with the right bytes.
    #[track_caller]
    pub fn complete(&self, transfer: Transfer) {
        assert_eq!(self.outcome(transfer), [None, None]);
    }

    /// The errors of the send and of the receive. A receive that succeeds must have the right bytes.
    #[track_caller]
    pub fn outcome(&self, Transfer { send, receive, payload }: Transfer) -> [Option<Error>; 2] {
        let (sent, received) = (self.finish(send), self.finish(receive));
        if received.error.is_none() {
            assert_same(&payload.sink.read()[..received.length], payload.bytes, "a tagged message");
        }
        [sent.error, received.error]
    }

    /// Transfers until this many rails carry pieces, since a rail's link opens on first use and in its own time.
    pub fn open_rails(&self, count: usize, call: Call) {
        self.until(|| {
            self.world.clear_tallies();
            self.carry(By::Tag, HOST, HOST, 1_000_000);
            self.world.tallies().iter().filter(|tally| tally.call == call).count() >= count
        });
        self.world.clear_tallies();
    }

    /// Moves a payload from the first side to the second, and requires the right bytes. A list in a region is a list of
    /// ranges.
    #[track_caller]
    pub fn carry(&self, by: By, from: Form, to: Form, length: usize) {
        let Payload { bytes, source, sink } = Payload::new(self, from, to, length);
        let (there, back) = (self.connect(0), self.connect(1));
        let mut region: Option<Region> = None;
        let requests: Vec<Pending> = match by {
            By::Tag => vec![post!(from source, |it| there.send(0, it)), post!(into sink, |it| back.receive(0, it))],
            By::Stream => vec![post!(from source, |it| there.write(it)), post!(into sink, |it| back.read_exact(it))],
            By::Active => {
                let (send, mut message) = (post!(from source, |it| there.send_active(ACTIVE, b"head", it)), None);
                self.until(|| {
                    message = self.take_active(1).pop();
                    message.is_some()
                });
                let message = message.unwrap().resume(&self.workers[1]).unwrap();
                assert_eq!(message.header(), b"head");
                vec![send, post!(into sink, |it| message.receive(it))]
            }
            By::Put => {
                let ((local, remote), ranges) = (self.expose(1, &sink), sink.ranges());
                region = Some(local);
                vec![post!(from source, |it| there.put_list(&remote, &ranges, it)), Box::new(there.flush())]
            }
            By::Get => {
                let ((local, remote), ranges) = (self.expose(0, &source), source.ranges());
                region = Some(local);
                vec![post!(into sink, |it| back.get_list(&remote, &ranges, it))]
            }
        };
        let what = format!("{length} bytes by {by:?} from {from:?} to {to:?}");
        requests.into_iter().for_each(|request| assert_eq!(self.finish(request).error, None, "{what}"));
        assert_same(&sink.read(), bytes, what);
        self.until(|| region.as_ref().is_none_or(Region::is_quiet));
    }
}
