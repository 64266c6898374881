//! Links two of this package's programs as shared libraries, so that `cargo install` brings what `laneway run` preloads.
//!
//! Their own crates must hold no code, since rustc compiles a program's on the assumption that it is an executable.

use std::{env, fs};

const EXPORTS: &str = "{ global: ucp_*; ucs_*; ucc_*; mca_coll_ucc_*; local: *; };";

fn main() {
    let exports = format!("{}/exports.map", env::var("OUT_DIR").expect("cargo names a folder"));
    fs::write(&exports, EXPORTS).expect("cargo's folder is writable");
    for (program, name) in [("libucp-laneway", "libucp.so.0"), ("libucc-laneway", "libucc.so.1")] {
        let add = |argument: &str| println!("cargo::rustc-link-arg-bin={program}={argument}");
        add("-shared");
        // The layers' own build scripts say why each needs its name, and must stay loaded.
        add(&format!("-Wl,-soname,{name},-z,nodelete"));
        // `-Wl` would split a path at its commas.
        add("-Xlinker");
        add(&format!("--version-script={exports}"));
    }
    println!("cargo::rerun-if-changed=build.rs");
}
