//! Links the shared library so that it shows its interface and nothing else.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,liblaneway.so.1");
    // The bundled plugins' entry points stay inside.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    // Its thread, and the plugins that log through it, outlive `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
