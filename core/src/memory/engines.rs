//! The memory engines, which know what kind of memory an address is of.

use std::sync::Arc;

use laneway_plugin_api::host::Domain;
use laneway_plugin_api::{Class, Pointer};

#[derive(Clone)]
pub(crate) struct Engines(pub Vec<Arc<Domain>>);

impl Engines {
    /// The first that knows `address`, and what it says.
    pub fn query(&self, address: *const u8, dmabuf: bool) -> Option<(&Arc<Domain>, Pointer)> {
        self.0.iter().find_map(|engine| Some((engine, engine.query(address.addr() as u64, dmabuf)?)))
    }

    pub fn class_of(&self, address: *const u8) -> Class {
        self.query(address, false).map(|(_, it)| it.class).filter(|class| !class.is_host()).unwrap_or(Class::HOST)
    }
}
