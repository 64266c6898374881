//! The containers that the standard library lacks.

mod chains;
mod grouped;
mod list;

pub(crate) use chains::Chains;
pub(crate) use grouped::Grouped;
pub(crate) use list::{BoxList, Linked, List, Next, Ptr};

/// `SlotMap::get_mut`, in a form that compiles to half the instructions.
#[inline(always)]
pub(crate) fn entry<K: slotmap::Key, V>(map: &mut slotmap::SlotMap<K, V>, key: K) -> Option<&mut V> {
    // SAFETY: the key was just found.
    map.contains_key(key).then(|| unsafe { map.get_unchecked_mut(key) })
}
