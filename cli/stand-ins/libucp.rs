//! The libucp layer, as `cargo install` places it beside the command.

#![no_main]

use ucp as _;
