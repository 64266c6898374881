//! Where requests are stored. Unlike a general slot map, it fills a slot in place, which the fast path needs:
//! moving a value that was just built stalls the CPU for longer than all the rest of posting a receive takes.

use super::requests::{Request, State, Status};
use super::{RequestKey, id_of, key_of};

struct Slot {
    /// The id of its key while it is in use. Otherwise its version is even, which no key's is.
    id: u64,
    next_free: usize,
    request: Request,
}

const VERSION: u64 = 1 << 32;

#[derive(Default)]
pub(super) struct RequestTable {
    slots: Vec<Slot>,
    /// One past the end if there is none.
    first_free: usize,
}

impl RequestTable {
    #[inline(always)]
    pub fn add(&mut self, state: State, status: Status) -> RequestKey {
        if self.first_free >= self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[self.first_free];
        (self.first_free, slot.id) = (slot.next_free, slot.id.wrapping_add(VERSION));
        (slot.request.state, slot.request.status) = (state, status);
        key_of(slot.id)
    }

    #[cold]
    fn grow(&mut self) {
        let index = self.slots.len();
        self.slots.push(Slot { id: index as u64, next_free: index + 1, request: Request::default() });
    }

    #[inline(always)]
    pub fn get(&self, key: RequestKey) -> Option<&Request> {
        let id = id_of(key);
        self.slots.get(id as u32 as usize).filter(|slot| slot.id == id).map(|slot| &slot.request)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: RequestKey) -> Option<&mut Request> {
        let id = id_of(key);
        self.slots.get_mut(id as u32 as usize).filter(|slot| slot.id == id).map(|slot| &mut slot.request)
    }

    /// Frees a request's slot. The caller must leave the request unwatched and with nothing extra.
    #[inline(always)]
    pub fn remove(&mut self, key: RequestKey) -> Option<&mut Request> {
        let id = id_of(key);
        let slot = self.slots.get_mut(id as u32 as usize).filter(|slot| slot.id == id)?;
        (slot.id, slot.next_free, self.first_free) = (id.wrapping_add(VERSION), self.first_free, id as u32 as usize);
        Some(&mut slot.request)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestKey, &Request)> {
        self.slots.iter().filter(|slot| slot.id & VERSION != 0).map(|slot| (key_of(slot.id), &slot.request))
    }
}
