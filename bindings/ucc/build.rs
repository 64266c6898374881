//! Links the library so that it can stand in for UCC's.

fn main() {
    // A preloaded file with this name keeps the loader from looking for another.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucc.so.1");
    // The bundled plugins' entry points stay inside.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    // Open MPI unloads its components, but a thread of the core may outlive them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
