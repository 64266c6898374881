//! The headers: that they are current, and that a plugin in C needs no more.

mod common;

use common::carries_every_operation;
use laneway_install_tests::{Folder, checkout, read};
use laneway_plugin_api::abi;

#[test]
fn the_generated_files_are_current() {
    for (file, text) in laneway_headers::generate() {
        assert!(std::fs::read_to_string(&file).unwrap() == text, "run `cargo run -p laneway-headers` for {file:?}");
    }
}

#[test]
fn the_headers_compile_together_with_the_sizes_that_rust_has() {
    let sizes = [
        ("lwp_table", size_of::<abi::Table>()),
        ("lwp_event", size_of::<abi::Event>()),
        ("lwp_device", size_of::<abi::RawDevice>()),
        ("lwp_pointer", size_of::<abi::Pointer>()),
        ("lwp_capability", size_of::<abi::Capability>()),
    ];
    let checks = sizes.map(|(name, size)| format!("LWP_HAS_SIZE({name}, {size});\n")).concat();
    let folder = Folder::default();
    folder.write("both.c", &format!("#include <laneway.h>\n#include <laneway_plugin.h>\n{checks}"));
    let [library, plugin] = ["bindings/c/include", "plugin-api/include"].map(checkout);
    let compile = format!("cc -fsyntax-only -Wall -Wextra -Wpedantic -Werror -I{library:?} -I{plugin:?}");
    folder.run(&format!("{compile} -std=c11 both.c"));
    let refusal = folder.run(&format!("{compile} -fpack-struct both.c || echo refused"));
    assert!(refusal.contains("laid out differently") && refusal.ends_with("refused\n"), "{refusal}");
}

#[test]
fn the_example_in_c_carries_every_operation() {
    carries_every_operation(&read("plugin-api/include/laneway_plugin.h"), &read("examples/plugins/unix/unix.c"));
}

#[test]
fn a_plugin_with_a_shorter_table_carries_every_operation() {
    let header = read("plugin-api/include/laneway_plugin.h");
    let commit = header.find("(*commit)").unwrap();
    let (kept, rest) = header.split_at(commit + header[commit..].find('\n').unwrap());
    let rest = rest[rest.find("\n} lwp_table;").unwrap()..].replace("LWP_HAS_SIZE(lwp_table", "// ");
    carries_every_operation(&format!("{kept}{rest}"), &read("examples/plugins/unix/unix.c"));
}
