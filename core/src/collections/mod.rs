//! The containers that the standard library lacks.

mod chains;
mod grouped;
mod list;

pub(crate) use chains::Chains;
pub(crate) use grouped::Grouped;
pub(crate) use list::{Linked, List, Next, Ptr};
