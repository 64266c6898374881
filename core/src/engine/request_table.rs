//! Where requests are stored. Unlike a general slot map, it fills a slot in place and keeps a key in one word, which
//! the fast path needs: moving a value that was just built stalls the CPU for longer than posting a receive takes.

use slotmap::{Key, KeyData};

use super::requests::{Request, State, Status};

/// A slot's index, and above it the version that the slot has while this request is in it, which is odd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestKey(u64);

const VERSION_STEP: u64 = 1 << 32;

impl RequestKey {
    /// Any word makes a key. If it never was one, it finds nothing or another's request.
    #[inline(always)]
    pub fn of(word: u64) -> RequestKey {
        RequestKey(word | VERSION_STEP)
    }

    #[inline(always)]
    pub fn word(self) -> u64 {
        self.0
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

impl From<KeyData> for RequestKey {
    #[inline(always)]
    fn from(data: KeyData) -> RequestKey {
        RequestKey(data.as_ffi())
    }
}

impl Default for RequestKey {
    #[inline(always)]
    fn default() -> RequestKey {
        KeyData::default().into()
    }
}

// SAFETY: its data is always what it was made from, and every derived trait goes by that alone.
unsafe impl Key for RequestKey {
    #[inline(always)]
    fn data(&self) -> KeyData {
        KeyData::from_ffi(self.0)
    }
}

struct Slot {
    /// The word of its key while it is in use. Otherwise its version is even.
    word: u64,
    next_free: usize,
    request: Request,
}

pub(super) struct RequestTable {
    slots: Vec<Slot>,
    /// One past the end if there is none.
    first_free: usize,
    /// The version of a new slot. It differs between workers, so that one's key finds nothing on another.
    first_version: u32,
}

impl RequestTable {
    pub fn new(random: u32) -> RequestTable {
        RequestTable { slots: Vec::new(), first_free: 0, first_version: random & !1 }
    }

    /// The most requests that it has held at once.
    pub fn peak(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub fn add(&mut self, state: State, status: Status) -> RequestKey {
        let slot = loop {
            match self.slots.get_mut(self.first_free) {
                Some(slot) => break slot,
                None => self.grow(),
            }
        };
        let word = slot.word.wrapping_add(VERSION_STEP);
        (self.first_free, slot.word, slot.request.state, slot.request.status) = (slot.next_free, word, state, status);
        slot.request.connection = Default::default();
        RequestKey(word)
    }

    #[cold]
    fn grow(&mut self) {
        let index = self.slots.len();
        let word = u64::from(self.first_version) * VERSION_STEP + index as u64;
        self.slots.push(Slot { word, next_free: index + 1, request: Request::default() });
    }

    #[inline(always)]
    pub fn get(&self, key: RequestKey) -> Option<&Request> {
        self.slots.get(key.index()).filter(|slot| slot.word == key.0).map(|slot| &slot.request)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: RequestKey) -> Option<&mut Request> {
        self.slots.get_mut(key.index()).filter(|slot| slot.word == key.0).map(|slot| &mut slot.request)
    }

    /// Frees a request's slot. The caller must leave the request unwatched and with nothing extra.
    #[inline(always)]
    pub fn remove(&mut self, key: RequestKey) -> Option<&mut Request> {
        let slot = self.slots.get_mut(key.index()).filter(|slot| slot.word == key.0)?;
        (slot.word, slot.next_free, self.first_free) = (key.0.wrapping_add(VERSION_STEP), self.first_free, key.index());
        Some(&mut slot.request)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestKey, &Request)> {
        self.slots
            .iter()
            .filter(|slot| slot.word & VERSION_STEP != 0)
            .map(|slot| (RequestKey(slot.word), &slot.request))
    }
}
