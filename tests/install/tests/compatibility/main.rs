//! What every release must keep, held to the records in `frozen/`. See docs/compatibility.md.

mod archive;
mod c;
#[path = "../common/mod.rs"]
mod common;
mod record;
mod rust;
mod sealed;
mod settings;
mod text;
