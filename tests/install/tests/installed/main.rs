//! Each way of getting Laneway, by the commands that the manual gives.

#[path = "../common/mod.rs"]
mod common;
mod from_git;
mod release;
mod runtimes;
mod vendors;

use std::path::Path;

use laneway_install_tests::{Folder, assert_says, checkout, installed, quoted, unpacked};

/// Adds `./client`, a program that looks for UCX.
fn with_client(folder: Folder) -> Folder {
    folder.write("client.c", include_str!("../../c/ucx_client.c"));
    folder.run("cc client.c -ldl -o client");
    folder
}

#[test]
#[ignore = "needs a release build"]
fn the_archive_works_for_an_ordinary_user_after_a_move() {
    let folder = with_client(installed()).with("moved=\"$PWD/with space é\"");
    folder.run("mv \"$prefix\" \"$moved\"; ln -s \"$moved/bin/laneway\" linked");
    let info = folder.run("./linked info");
    for plugin in std::fs::read_dir(checkout("plugins")).unwrap().map(|plugin| plugin.unwrap()) {
        if std::fs::read_to_string(plugin.path().join("Cargo.toml")).unwrap().contains("cdylib") {
            assert_says(&info, &[&format!("with space é/lib/laneway/liblaneway_{}.so", plugin.file_name().display())]);
        }
    }
    assert!(!info.contains("cannot load it") && !info.contains("built in"), "{info}");
    assert_says(&folder.run("\"$moved/bin/laneway\" perf --size 8,1M --time 10ms"), &["mm/memory", "tcp/lo"]);
    assert_says(&folder.run("./linked run ./client"), &["é/lib/laneway/libucp.so.0 has read its configuration"]);
}

#[test]
#[ignore = "needs a release build, and the old versions of glibc that .ci/suites/install gets"]
fn the_archive_runs_where_there_is_nothing_but_an_old_glibc() {
    for version in ["2.17", "2.28"] {
        let folder = unpacked(Folder::default());
        folder.write("client.c", include_str!("../../c/ucx_client.c"));
        let script = r#"mkdir -p root/{lib64,dev,proc,sys}; mv laneway-*-linux root/laneway
            cp -R "$old"/lib64/*.so* "$old/../../lib/libgcc_s.so.1" root/lib64
            for folder in dev proc sys; do mount --rbind /$folder root/$folder; done
            ip link set lo up
            build() { cc --sysroot="$old" -B"$old/usr/lib64" -static-libgcc -Wl,--no-as-needed,-rpath-link,root/lib64 "$@"; }
            build client.c -ldl -o root/client
            build root/laneway/{share/laneway/examples/c/pair.c,lib/liblaneway.so,lib/laneway/libucc.so.1} \
                -Iroot/laneway/include -Wl,-rpath,/laneway/lib:/laneway/lib/laneway -o root/pair
            chroot root /lib64/libc.so.6
            chroot root /pair
            laneway() { chroot root /laneway/bin/laneway "$@"; }
            laneway info
            laneway perf --size 8,1M --time 10ms --check
            laneway run /client"#;
        folder.write("script", script);
        let old = checkout(&format!("target/old-hosts/{version}/x86_64-conda-linux-gnu/sysroot"));
        let said = folder
            .run(&format!("old={old:?} PATH=$PATH:/usr/sbin unshare --map-root-user --mount --net bash -eu script"));
        assert_says(&said, &[&format!("version {version}"), "mm/memory", "tcp/lo", "has read its configuration"]);
        assert!(!said.contains("cannot load it") && !said.contains("built in"), "{said}");
    }
}

#[test]
#[ignore = "needs a release build and man"]
fn the_archive_has_manual_pages_completions_and_sample_settings() {
    let folder = installed();
    let pages = folder.run("man laneway; man laneway-perf; man laneway-run");
    assert_says(&pages, &["laneway-doctor(1)", "--transport", "built for UCX"]);
    let complete = "COMP_WORDS=(laneway perf --tran) COMP_CWORD=2; _laneway laneway --tran perf; echo $COMPREPLY";
    let load = quoted("docs/install.md", "Manual pages and completions", "sh");
    assert_eq!(folder.run(&format!("{load}\n{complete}")), "--transport\n");
    folder.run(
        r#"cd "$prefix/share"; grep -q doctor zsh/site-functions/_laneway; grep -q doctor fish/*/laneway.fish
        grep -q '^# ' laneway/CHANGELOG.md
        for sample in laneway/examples/settings/*; do laneway config --check "$sample"; done"#,
    );
}

#[test]
#[ignore = "needs a release build"]
fn every_link_in_the_archives_manual_leads_to_a_file_in_it() {
    let folder = installed();
    let pages = folder.run("find \"$prefix\" -name '*.md'");
    let mut links = Vec::new();
    for page in pages.lines().map(Path::new) {
        let text = std::fs::read_to_string(page).unwrap();
        let targets = text.split("```").step_by(2).flat_map(|prose| prose.split("](").skip(1));
        let files = targets.filter_map(|rest| rest.split([')', '#']).next()).filter(|it| !it.contains("://"));
        links.extend(files.map(|file| (page, page.parent().unwrap().join(file))));
    }
    let dead: Vec<_> = links.iter().filter(|(_, file)| !file.exists()).collect();
    assert!(links.len() > 100 && dead.is_empty(), "of {} links, these are dead: {dead:#?}", links.len());
}
