//! Links the shared library so that it shows its interface and nothing else.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,liblaneway.so.1");
    // The bundled plugins' entry points stay inside.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    println!("cargo::rerun-if-changed=build.rs");
}
