//! The libucc layer, as `cargo install` places it beside the command.

#![no_main]

use ucc as _;
