//! What every release must keep, held to the records in `frozen/`. See docs/compatibility.md.

mod archive;
mod record;
mod sealed;
mod settings;
