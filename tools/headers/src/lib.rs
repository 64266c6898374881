//! Writes Laneway's C headers and Fortran module from the Rust definitions, comments included.
//!
//! A general generator would leave the plugin table without its contracts, which stand on the Rust traits. This one
//! knows only the few forms that the two interfaces use, and panics at any other.

mod c;
mod fortran;
mod model;
mod prose;
mod read;

use std::path::{Path, PathBuf};

use model::Interface;

/// Each generated file, and the text that it should have.
pub fn generate() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the crate lies in the repository");
    let in_folder = |folder: &str, modules: &[&str]| -> Vec<PathBuf> {
        modules.iter().map(|module| root.join(folder).join(module).with_extension("rs")).collect()
    };

    let modules =
        ["abi/mod", "error", "settings", "device", "abi/capability", "abi/data", "abi/table", "traits", "events"];
    let plugin = Interface::read("lwp", &in_folder("plugin-api/src", &modules));

    let modules = [
        "status",
        "logging",
        "context",
        "arguments",
        "worker",
        "request",
        "options",
        "buffer",
        "endpoint",
        "listener",
        "messages",
        "region",
        "remote",
        "inquiries",
        "group",
        "elements",
        "collectives",
    ];
    let library = Interface::read("laneway", &in_folder("bindings/c/src", &modules));

    let files = [
        ("plugin-api/include/laneway_plugin.h", c::header(&plugin, include_str!("../templates/plugin.h"))),
        ("bindings/c/include/laneway.h", c::header(&library, include_str!("../templates/laneway.h"))),
        ("bindings/c/include/laneway.f90", fortran::module(&library, include_str!("../templates/laneway.f90"))),
    ];
    files.map(|(file, text)| (root.join(file), text)).into()
}
