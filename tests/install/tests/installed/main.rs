//! Each way of getting Laneway, by the commands that the manual gives.
//!
//! `LANEWAY_TEST_DEBUG=1` makes the archive from a debug build.

#[path = "../common/mod.rs"]
mod common;
mod from_git;
mod runtimes;
mod vendors;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use laneway_install_tests::{Folder, assert_says, checkout, quoted};

static ARCHIVE: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut build = Command::new("timeout");
    build.arg("1500").arg(checkout("tools/archive")).args(std::env::var_os("LANEWAY_TEST_DEBUG").map(|_| "--debug"));
    let built = build.stderr(Stdio::inherit()).output().unwrap();
    assert!(built.status.success(), "{built:?}");
    String::from_utf8(built.stdout).unwrap().trim().into()
});

/// Unpacks the archive in a folder, whose scripts then have its variables.
fn unpacked(folder: Folder) -> Folder {
    std::fs::copy(&*ARCHIVE, folder.path(ARCHIVE.file_name().unwrap().to_str().unwrap())).unwrap();
    let steps = quoted("docs/install.md", "The archive", "sh");
    let (unpack, variables) = steps.split_once('\n').unwrap();
    folder.run(unpack);
    folder.with(variables)
}

fn installed() -> Folder {
    unpacked(Folder::default().of_ordinary_user())
}

#[test]
#[ignore = "needs a release build"]
fn the_archive_works_for_an_ordinary_user_after_a_move() {
    let folder = installed().with("moved=\"$PWD/with space é\"");
    folder.run("mv \"$prefix\" \"$moved\"; ln -s \"$moved/bin/laneway\" linked");
    let info = folder.run("./linked info");
    for plugin in std::fs::read_dir(checkout("plugins")).unwrap().map(|plugin| plugin.unwrap()) {
        if std::fs::read_to_string(plugin.path().join("Cargo.toml")).unwrap().contains("cdylib") {
            assert_says(&info, &[&format!("with space é/lib/laneway/liblaneway_{}.so", plugin.file_name().display())]);
        }
    }
    assert!(!info.contains("cannot load it") && !info.contains("built in"), "{info}");
    assert_says(&folder.run("\"$moved/bin/laneway\" perf"), &["mm/memory", "tcp/lo"]);

    folder.write("client.c", include_str!("../../c/ucx_client.c"));
    assert_says(&folder.run("./linked run true || echo refused"), &["cannot be preloaded; move it", "refused"]);
    let client = folder.run("mv \"$moved\" again; cc client.c -ldl -o client; again/bin/laneway run ./client");
    assert_says(&client, &["again/lib/laneway/libucp.so.0", "read its configuration"]);
}
