//! Each way of getting Laneway, by the commands that the manual gives.

#[path = "../common/mod.rs"]
mod common;
mod from_git;
mod runtimes;
mod vendors;

use laneway_install_tests::{assert_says, checkout, installed};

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
    assert_says(&folder.run("\"$moved/bin/laneway\" perf --size 8,1M --time 10ms"), &["mm/memory", "tcp/lo"]);

    folder.write("client.c", include_str!("../../c/ucx_client.c"));
    assert_says(&folder.run("./linked run true || echo refused"), &["cannot be preloaded; move it", "refused"]);
    let client = folder.run("mv \"$moved\" again; cc client.c -ldl -o client; again/bin/laneway run ./client");
    assert_says(&client, &["again/lib/laneway/libucp.so.0", "read its configuration"]);
}
