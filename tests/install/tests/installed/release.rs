//! What users wrote for the first release, taken from git's history, on today's library.

use laneway_install_tests::{Folder, assert_says, checkout, unpacked};

use crate::common::carries_every_operation;
use crate::from_git::building;

const RELEASE: &str = "0a6fb86";

/// Puts the release's tree in `release`.
fn unpack_release(folder: Folder) -> Folder {
    folder.run(&format!("git -C {:?} archive --prefix=release/ {RELEASE} | tar --extract --touch", checkout("")));
    folder
}

/// Makes the release's examples, its manual and its tests of the API one package on today's crates.
const MANIFEST: &str = r#"
    [package]
    name = "first-release"
    edition = "2024"
    autotests = false
    autobenches = false

    [lib]
    path = "manual.rs"

    [[example]]
    name = "stencil"
    path = "collectives/examples/stencil.rs"

    [[test]]
    name = "api"
    path = "tests/api/main.rs"

    [dependencies]
    laneway.path = "TODAY"
    laneway-collectives.path = "TODAY/collectives"
    laneway-plugin-api.path = "TODAY/plugin-api"
    laneway-testing.path = "TODAY/tests/support"
    fastrand = "2"
    libc = "0.2"
    tempfile = "3"
    tokio = { version = "1", features = ["macros", "net", "rt", "sync", "time"] }

    [workspace]
"#;

#[test]
#[ignore = "needs git and the registry, and builds for a minute"]
fn its_rust_examples_and_manual_run_and_its_tests_compile() {
    let (folder, today) = (unpack_release(building()), checkout(""));
    let pages = ["README.md", "docs/guide.md", "docs/gpu.md", "docs/collectives.md"];
    let manual = pages.map(|page| format!("#[doc = include_str!({page:?})]\n")).concat();
    folder.write("release/manual.rs", &(manual + "pub struct Manual;"));
    folder.write("release/Cargo.toml", &MANIFEST.replace("TODAY", today.to_str().unwrap()));
    let said = folder.run(&format!(
        "cd release; cp {:?} .
        cargo build --examples --test api
        for example in hello kv rpc tokio stencil; do target/debug/examples/$example; done
        cargo test --doc",
        checkout("Cargo.lock")
    ));
    assert_says(&said, &["the clients inserted", "bytes came back", "of the exact solution", "test result: ok."]);
    assert!(!said.contains("ok. 0 passed"), "{said}");
}

#[test]
#[ignore = "needs git, a release build, pkg-config and Fortran"]
fn its_c_and_fortran_run_with_its_headers_and_with_todays() {
    let folder = unpack_release(unpacked(Folder::default()));
    for headers in ["release/bindings/c/include", "$(pkg-config --variable=includedir laneway)"] {
        let said = folder.run(&format!(
            r#"headers={headers} libraries=$(pkg-config --libs laneway)
            cc -Wall -Werror -I"$headers" release/bindings/c/examples/pair.c $libraries -o pair; ./pair
            gfortran "$headers/laneway.f90" release/bindings/c/examples/hello.f90 $libraries -o hello; ./hello
            # This calls every function. It also poses as a later release, with a field that has to lie beyond today's.
            sed 's/uint64_t later;/uint64_t room[8], later;/; s/wrong}}, 1}}/wrong}}, .later = 1}}/' release/tests/install/c/api.c >api.c
            cc -Wall -Werror -I"$headers" -Irelease/tests/install/c api.c $libraries -pthread -ldl -o api
            LANEWAY_TRANSPORTS=mm ./api"#
        ));
        assert_says(&said, &["the region holds \"hello\"", "tag 7", " mm/"]);
    }
}

#[test]
#[ignore = "needs git, a release build and the registry"]
fn its_plugins_work_as_they_were_built_and_when_built_again() {
    let folder = unpack_release(unpacked(building()));
    let read = |path: &str| std::fs::read_to_string(folder.path("release").join(path)).unwrap();
    let unix = read("examples/plugins/unix/unix.c");
    carries_every_operation(&read("plugin-api/include/laneway_plugin.h"), &unix);
    carries_every_operation(&laneway_install_tests::read("plugin-api/include/laneway_plugin.h"), &unix);
    let conform = "cargo build; laneway conform target/debug/liblaneway_toy.so";
    let said = folder.run(&format!(
        "cd release/examples/plugins/toy; {conform}
        sed -i 's|../../../plugin-api|{}|' Cargo.toml; {conform}",
        checkout("plugin-api").display()
    ));
    assert_eq!(said.matches("\ntoy conforms: ").count(), 2, "{said}");
}

#[test]
#[ignore = "needs git and a release build"]
fn its_sample_settings_are_valid() {
    let folder = unpack_release(unpacked(Folder::default()));
    let said = folder.run("for file in release/examples/settings/*; do laneway config --check $file; done");
    assert_eq!(said.matches("is valid").count(), 3, "{said}");
}
