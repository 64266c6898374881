//! `laneway conform` on sound plugins, on plugins that are broken on purpose, and on files that are none.

#[path = "../common/mod.rs"]
mod common;

use std::path::{Path, PathBuf};
use std::process::Command;

use common::{COMMAND, Ended, StandIn, compile, laneway, run};
use tempfile::TempDir;

fn example(folder: &Path) -> PathBuf {
    compile(folder, "unix", "examples/plugins/unix/unix.c", &[])
}

/// Runs the command, with a stand-in for the GPU's driver.
fn conform(plugin: impl AsRef<Path>, options: &str) -> Ended {
    run(StandIn::new().add_to(laneway(&format!("conform {options}")).arg(plugin.as_ref())))
}

/// Runs the command on the example or a bundled plugin, with a fault added.
fn with_fault(sound: &str, fault: &str, options: &str) -> Ended {
    let folder = TempDir::new().unwrap();
    let bundled = Path::new(COMMAND).with_file_name(format!("deps/liblaneway_{sound}.so"));
    let library = if sound == "unix" { example(folder.path()) } else { bundled };
    let definitions =
        [format!("-DSOUND={library:?}"), format!("-DENTRY=\"laneway_plugin_{sound}\""), format!("-DFAULT={fault}")];
    conform(compile(folder.path(), "broken", "cli/tests/conform/broken.c", &definitions), options)
}

/// Requires the verdict, and one line with all of `words`.
#[track_caller]
fn assert_condemned(ended: Ended, words: &[&str]) {
    ended.assert_fails(1, "broken does not conform");
    assert!(ended.stdout.lines().any(|line| words.iter().all(|word| line.contains(word))), "{ended:?}");
}

#[test]
fn the_example_in_c_conforms() {
    let folder = TempDir::new().unwrap();
    let text = conform(example(folder.path()), "").text();
    assert!(text.contains("passed  room_wakes_a_busy_sender") && text.contains("\nunix conforms: "), "{text}");
}

#[test]
fn a_plugin_is_found_by_name_on_the_path_or_linked_in() {
    let folder = TempDir::new().unwrap();
    let library = example(folder.path());
    let text = run(laneway("conform unix --case claims").env("LANEWAY_PLUGIN_PATH", folder.path())).text();
    assert!(text.starts_with(&format!("unix   {}\n", library.display())), "{text}");

    let alone = folder.path().join("bin/laneway");
    std::fs::create_dir(folder.path().join("bin")).unwrap();
    run(Command::new("cp").arg(COMMAND).arg(&alone)).text();
    let text = run(&mut common::command(&alone, "conform mm --case offers_are_fetched")).text();
    assert!(text.starts_with("mm   built in\n") && text.contains("passed  offers_are_fetched"), "{text}");
}

#[test]
fn json_has_each_case_and_then_the_verdict() {
    let objects = conform("tcp", "--json --case keep").objects();
    let (verdict, cases) = objects.split_last().unwrap();
    let bulk = cases.iter().find(|case| case["case"] == "bulk_data_keeps_its_limits").unwrap();
    assert_eq!((&bulk["device"], &bulk["verdict"]), (&"lo".into(), &"passed".into()));
    assert!(cases.iter().all(|case| case["device"] == "lo"), "the setting `devices` was passed over: {cases:?}");
    assert_eq!((&verdict["conforms"], &verdict["passed"]), (&true.into(), &1.into()));
}

#[test]
fn reordering_is_condemned() {
    assert_condemned(with_fault("self", "REORDERING", "--case held_frames"), &["FAILED", "arrived where", "was due"]);
}

#[test]
fn false_limits_are_condemned() {
    let frames = with_fault("unix", "FALSE_FRAME_LIMIT", "--case limit");
    assert_condemned(frames, &["FAILED", "claims frames of 65536 bytes", "32768"]);
    assert_condemned(
        with_fault("tcp", "FALSE_SIZE_LIMIT", "--case limit"),
        &["FAILED", "claims bulk for 16777217 bytes"],
    );
    assert_condemned(with_fault("tcp", "FALSE_LIST_LIMIT", "--case limit"), &["FAILED", "claims bulk", "in a list of"]);
}

#[test]
fn a_claim_with_no_function_behind_it_is_condemned() {
    assert_condemned(
        with_fault("unix", "FALSE_CLAIM", "--case gets"),
        &["FAILED", "claims get", "lacks this operation"],
    );
}

#[test]
fn a_claim_that_cannot_be_tried_is_not_passed() {
    let text = with_fault("unix", "UNKNOWN_MEMORY", "--case limit").text();
    assert!(text.contains("UNTRIED offers_keep_their_limits") && text.contains("1 untried"), "{text}");
}

#[test]
fn claims_on_device_memory_are_tried_by_way_of_an_engine() {
    let text = conform("cuda_ipc", "--case offers_keep").text();
    assert!(text.contains("passed  offers_keep_their_limits"), "{text}");
    let ended = with_fault("cuda_copy", "WRONG_REDUCTION", "--case reductions");
    assert_condemned(ended, &["FAILED", "claims reduce", "the maximum of"]);
}

#[test]
fn a_lost_completion_is_condemned() {
    let ended = with_fault("tcp", "LOST_COMPLETION", "--case bulk_data_keeps --timeout 1s");
    assert_condemned(ended, &["FAILED", "in vain for an operation to complete"]);
}

#[test]
fn a_crash_is_a_verdict_and_the_third_failure_is_the_last() {
    let ended = with_fault("unix", "CRASH", "");
    assert_eq!(ended.stdout.matches("CRASHED").count(), 3, "{ended:?}");
    ended.assert_fails(1, "--device sockets --case a_graceful_close_delivers_every_frame --in-process");
    assert_condemned(ended, &["CRASHED", "a_graceful_close", "SIGSEGV"]);
    assert_condemned(with_fault("unix", "EXIT", "--case graceful"), &["CRASHED", "exited with status 0"]);
    with_fault("unix", "CRASH_IN_DISCOVERY", "").assert_fails(1, "listed its devices, the process died (signal: 6");
}

#[test]
fn a_hang_is_a_verdict() {
    assert_condemned(with_fault("unix", "HANG", "--case graceful --timeout 2s"), &["HUNG", "did not return"]);
}

#[test]
fn what_a_plugin_prints_changes_no_verdict() {
    let ended = with_fault("unix", "CHATTER", "--case graceful --json");
    assert!(ended.stderr.contains("chatter"), "{ended:?}");
    assert_eq!(ended.objects().last().unwrap()["conforms"], true);
}

#[test]
fn a_table_of_another_version_or_layout_is_refused() {
    with_fault("unix", "NEWER_MAJOR", "").assert_fails(1, "ABI version 2.1 and this host has version 1");
    with_fault("unix", "SHIFTED_TABLE", "").assert_fails(1, "laid out differently");
    with_fault("unix", "MISSING_FUNCTION", "").assert_fails(1, "lacks commit");
}

#[test]
fn a_file_that_is_no_plugin_is_refused() {
    let folder = TempDir::new().unwrap();
    let (whole, file) = (std::fs::read(example(folder.path())).unwrap(), folder.path().join("liblaneway_other.so"));
    conform(&file, "").assert_fails(1, "No such file");
    for (bytes, reason) in [(&[b'x'; 100][..], "ELF"), (&whole[..5000], "cut short"), (&whole, "laneway_plugin_other")]
    {
        std::fs::write(&file, bytes).unwrap();
        conform(&file, "").assert_fails(1, reason);
    }
    let unlinked = compile(folder.path(), "unix", "examples/plugins/unix/unix.c", &["-Daccept4=absent".into()]);
    conform(unlinked, "").assert_fails(1, "undefined symbol: absent");
    conform(folder.path(), "").assert_fails(1, "not a regular file");
    conform(COMMAND, "").assert_fails(1, "named liblaneway_NAME.so");
}

#[test]
fn a_wrong_name_lists_the_right_ones() {
    conform("tpc", "").assert_fails(1, "self, tcp");
    conform("mm", "--device lo").assert_fails(1, "only memory");
    conform("mm", "--case nothing_like_this").assert_fails(2, "--case");
    conform("self", "--case atomics").assert_fails(1, "not put to any test");
}
