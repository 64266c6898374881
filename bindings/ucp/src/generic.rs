//! Generic datatypes, which the client's own functions pack and unpack, a piece at a time.
//!
//! Those of MPI libraries work only on whole elements and in order, which the pieces of a transfer do not respect. So
//! each side carries what is left of an element over to the next piece, and the sender tells where its elements end.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::ptr;
use std::rc::Rc;

use laneway::raw::Untyped;

use crate::abi::*;
use crate::call::Data;
use crate::request::{Completion, Finish};
use crate::status::{Result, given, status};

/// The least room that the client is given to pack into, unless less is left. It is about that of UCX's fragments.
const LEAST_ROOM: usize = 8192;
/// Where the sender does not say, its bytes are unpacked in runs of this length, which most sizes of element divide.
const RUN: usize = 64 * 9 * 5 * 7 * 11;

/// Room for all of a short one.
pub type Fragment = MaybeUninit<[u8; LEAST_ROOM]>;

type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;

/// What a generic datatype's number points to.
#[derive(Clone, Copy)]
struct Generic {
    codec: Codec,
    context: Opaque,
}

fn generic(datatype: u64) -> Option<*mut Generic> {
    let address = ptr::with_exposed_provenance_mut::<Generic>((datatype & !UCP_DATATYPE_CLASS_MASK) as usize);
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC && !address.is_null()).then_some(address)
}

/// One use of a generic datatype, from its start to its finish.
pub struct Session {
    codec: Codec,
    state: Opaque,
    pub length: usize,
}

impl Session {
    /// There is none unless the datatype is generic.
    #[inline(always)]
    pub fn start(datatype: u64, data: Data) -> Result<Option<Session>> {
        let Some(generic) = generic(datatype) else { return Ok(None) };
        // SAFETY: a client uses a datatype only until it destroys it.
        let Generic { codec, context } = unsafe { *generic };
        let start = if data.is_sink { codec.unpack.and(codec.start_unpack) } else { codec.pack.and(codec.start_pack) };
        let state = given(start, "function for its datatype")?(context, data.memory, data.count);
        Ok(Some(Session { codec, state, length: codec.packed_size.map_or(0, |size| size(state)) }))
    }

    /// Whether all of it fits one fragment, and so is packed or unpacked at once.
    pub fn is_short(&self) -> bool {
        self.length <= LEAST_ROOM
    }

    /// Packs all of a short one. It may turn out shorter than the client said, as it may on UCX.
    #[inline(always)]
    pub fn pack_all(self, room: &mut Fragment) -> &[u8] {
        let (first, mut packed) = (room.as_mut_ptr().cast::<u8>(), 0);
        while let (Some(pack), left @ 1..) = (self.codec.pack, self.length.min(LEAST_ROOM) - packed) {
            match pack(self.state, packed, first.wrapping_add(packed), left) {
                0 => break,
                length => packed += length.min(left),
            }
        }
        // SAFETY: the client has filled this much of the room.
        unsafe { std::slice::from_raw_parts(first, packed) }
    }

    /// A buffer for up to `capacity` bytes, and the last step of its request, which unpacks them.
    #[inline(always)]
    pub fn unpack_later(self, capacity: usize) -> (Untyped, Finish) {
        let mut bytes = Vec::<u8>::with_capacity(capacity);
        // SAFETY: the last step holds the vector.
        let buffer = unsafe { Untyped::host(bytes.as_mut_ptr(), capacity) };
        let finish = move |completion: Completion| match (self.codec.unpack, completion.length.min(capacity)) {
            (Some(unpack), length @ 1..) if completion.status == UCS_OK => {
                Completion { status: unpack(self.state(), 0, bytes.as_ptr(), length).min(UCS_OK), ..completion }
            }
            _ => completion,
        };
        (buffer, Some(Box::new(finish)))
    }

    /// A closure that calls this holds the whole session.
    fn state(&self) -> Opaque {
        self.state
    }

    /// Packs as many whole elements from `offset` on as fit, and returns their length.
    fn pack(&self, offset: usize, into: &mut [u8]) -> usize {
        self.codec.pack.map_or(0, |pack| pack(self.state, offset, into.as_mut_ptr(), into.len()).min(into.len()))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.codec.finish.inspect(|finish| finish(self.state));
    }
}

/// A packer or an unpacker, which Laneway's request and the client's both hold.
pub struct Shared<T>(Rc<RefCell<T>>);

// SAFETY: it is touched only by the thread that has entered the worker.
unsafe impl<T> Send for Shared<T> {}

impl<T> Shared<T> {
    pub fn pair(value: T) -> [Shared<T>; 2] {
        let shared = Rc::new(RefCell::new(value));
        [Shared(shared.clone()), Shared(shared)]
    }
}

pub struct Packer {
    session: Session,
    /// How far the client has packed, which is to the end of an element.
    packed: usize,
    /// The last bytes before that, which may not all have been asked for yet.
    carried: Vec<u8>,
    /// The last end of an element within what was asked for.
    boundary: usize,
}

impl Packer {
    pub fn new(session: Session) -> Packer {
        Packer { session, packed: 0, carried: Vec::new(), boundary: 0 }
    }

    /// Packs the next elements into `carried`, with as much room as the first of them needs.
    fn carry(&mut self) -> Outcome {
        let left = self.session.length - self.packed;
        let mut room = LEAST_ROOM.min(left);
        loop {
            self.carried.resize(room, 0);
            match self.session.pack(self.packed, &mut self.carried) {
                0 if room < left => room = room.saturating_mul(2).min(left),
                length => {
                    self.carried.truncate(length);
                    self.packed += length;
                    return if length > 0 {
                        Ok(())
                    } else {
                        Err("the datatype is shorter than its packed size".into())
                    };
                }
            }
        }
    }

    fn fill(&mut self, mut offset: usize, mut into: &mut [u8]) -> Outcome {
        if offset < self.packed - self.carried.len() {
            // A piece is wanted again, and the start is the one end of an element that is known for sure.
            (self.packed, self.carried) = (0, Vec::new());
        }
        while !into.is_empty() {
            let mut length = 0;
            if offset < self.packed {
                let carried = &self.carried[self.carried.len() - (self.packed - offset)..];
                length = carried.len().min(into.len());
                into[..length].copy_from_slice(&carried[..length]);
            } else if offset == self.packed && into.len() >= LEAST_ROOM {
                length = self.session.pack(offset, into);
                self.packed += length;
                self.carried.clear();
            }
            if length == 0 {
                self.carry()?;
            }
            (offset, into) = (offset + length, &mut into[length..]);
        }
        self.boundary = if offset == self.packed { offset } else { self.packed - self.carried.len() };
        Ok(())
    }
}

impl laneway::Pack for Shared<Packer> {
    fn packed_length(&self) -> usize {
        self.0.borrow().session.length
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Outcome {
        self.0.borrow_mut().fill(offset, into)
    }

    fn boundary(&self) -> Option<usize> {
        Some(self.0.borrow().boundary)
    }
}

pub struct Unpacker {
    session: Session,
    /// The most bytes that it takes.
    capacity: usize,
    /// How far the client has unpacked, and the bytes that follow on from there.
    unpacked: usize,
    carried: Vec<u8>,
    /// Pieces that have overtaken others, by their offsets.
    ahead: BTreeMap<usize, Vec<u8>>,
    /// Where the sender's elements end, from `unpacked` on. It is absent if the sender does not say.
    boundaries: Option<BTreeSet<usize>>,
    status: Status,
}

impl Unpacker {
    pub fn new(session: Session, capacity: usize) -> Unpacker {
        let (unpacked, carried, ahead, boundaries) = Default::default();
        Unpacker { session, capacity, unpacked, carried, ahead, boundaries, status: UCS_OK }
    }

    fn unpack(&mut self, bytes: &[u8]) {
        if let Some(unpack) = self.session.codec.unpack.filter(|_| self.status == UCS_OK && !bytes.is_empty()) {
            self.status = unpack(self.session.state, self.unpacked, bytes.as_ptr(), bytes.len()).min(UCS_OK);
        }
        self.unpacked += bytes.len();
    }

    /// Takes the bytes that come next, and unpacks up to the last end of an element.
    fn append(&mut self, bytes: &[u8]) {
        let end = self.unpacked + self.carried.len() + bytes.len();
        let cut = match &mut self.boundaries {
            Some(all) => {
                let later = all.split_off(&(end + 1));
                std::mem::replace(all, later).pop_last().unwrap_or(0)
            }
            None => end - end % RUN,
        };
        let whole = cut.saturating_sub(self.unpacked);
        if self.carried.is_empty() {
            self.unpack(&bytes[..whole]);
            self.carried.extend_from_slice(&bytes[whole..]);
        } else {
            let mut carried = std::mem::take(&mut self.carried);
            carried.extend_from_slice(bytes);
            self.unpack(&carried[..whole]);
            carried.drain(..whole);
            self.carried = carried;
        }
    }

    fn take(&mut self, offset: usize, bytes: &[u8]) {
        if offset > self.unpacked + self.carried.len() {
            return drop(self.ahead.insert(offset, bytes.into()));
        }
        self.append(bytes);
        while let Some(next) = self.ahead.remove(&(self.unpacked + self.carried.len())) {
            self.append(&next);
        }
    }
}

impl Shared<Unpacker> {
    /// Unpacks what is left of a message that has arrived, and returns how that went.
    pub fn finish(self, completion: Completion) -> Completion {
        if completion.status != UCS_OK {
            return completion;
        }
        let mut unpacker = self.0.borrow_mut();
        let rest = std::mem::take(&mut unpacker.carried);
        unpacker.unpack(&rest);
        Completion { status: unpacker.status, ..completion }
    }
}

impl laneway::Unpack for Shared<Unpacker> {
    fn packed_length(&self) -> usize {
        self.0.borrow().capacity
    }

    /// The client's error is kept for the request's end, since the sender has done nothing wrong.
    fn unpack(&mut self, offset: usize, from: &[u8]) -> Outcome {
        self.0.borrow_mut().take(offset, from);
        Ok(())
    }

    fn note_boundary(&mut self, offset: usize) {
        self.0.borrow_mut().boundaries.get_or_insert_default().insert(offset);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(codec: Place<Codec>, context: Opaque, datatype: Place<u64>) -> Status {
    status(|| {
        let codec = given(codec.get().filter(|it| it.packed_size.is_some()), "functions for the datatype")?;
        // A box of pointers is aligned, which leaves the low bits for the class.
        let address = Box::into_raw(Box::new(Generic { codec, context })).expose_provenance();
        datatype.set(address as u64 | UCP_DATATYPE_GENERIC);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: u64) {
    // SAFETY: it came from a box, and a session has its own copy.
    drop(generic(datatype).map(|generic| unsafe { Box::from_raw(generic) }));
}
