//! `laneway info` and `laneway explain`.

mod common;

use std::path::{Path, PathBuf};

use common::{COMMAND, command, laneway, run};
use serde_json::Value;

fn plugins<'a>(info: &'a Value, name: &str) -> Vec<&'a Value> {
    info["plugins"].as_array().unwrap().iter().filter(|plugin| plugin["name"] == name).collect()
}

fn built_library(name: &str) -> PathBuf {
    Path::new(COMMAND).with_file_name(format!("deps/liblaneway_{name}.so")).canonicalize().unwrap()
}

#[test]
fn info_lists_each_plugin_with_its_library_and_capabilities() {
    let (info, text) = (run(&mut laneway("info --json")).object(), run(&mut laneway("info")).text());
    for name in ["self", "mm", "tcp"] {
        let [plugin] = plugins(&info, name)[..] else { panic!("{info}") };
        let library = built_library(name);
        assert_eq!((plugin["file"].as_str(), &plugin["problem"]), (library.to_str(), &Value::Null));
        assert!(text.contains(library.to_str().unwrap()), "{text}");
        let device = plugin["devices"].as_array().unwrap().iter().find(|device| device["problem"].is_null()).unwrap();
        let frames = device["capabilities"].as_array().unwrap().iter().find(|it| it["operation"] == "frames").unwrap();
        assert!(frames["bandwidth_gbs"].as_f64().unwrap() > 0.0 && frames["source"] == "host", "{frames}");
    }
}

#[test]
fn an_installed_command_takes_libraries_from_beside_it_and_the_rest_built_in() {
    let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let root = prefix.path().canonicalize().unwrap();
    let (program, library) = (root.join("bin/laneway"), root.join("lib/laneway/liblaneway_mm.so"));
    for (from, to) in [(COMMAND.into(), &program), (built_library("mm"), &library)] {
        std::fs::create_dir_all(to.parent().unwrap()).unwrap();
        // A copy could still be open for writing in a child that another test has just forked.
        std::fs::hard_link::<PathBuf, _>(from, to).unwrap();
    }
    let row = run(&mut command(&program, "perf tag_lat --size 8 -n 3 --json")).object();
    assert_eq!((row["plugins"]["mm"].as_str(), row["plugins"]["tcp"].as_str()), (library.to_str(), Some("built in")));
}

#[test]
fn a_broken_library_is_reported_and_its_path_stays_text() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("a\"b\\c\n\x1b[31m}é");
    std::fs::create_dir(&folder).unwrap();
    let file = folder.join("liblaneway_broken.so");
    std::fs::write(&file, "not a library").unwrap();
    let with_it = |arguments| run(laneway(arguments).env("LANEWAY_PLUGIN_PATH", &folder));

    let info = with_it("info --json").object();
    let [broken] = plugins(&info, "broken")[..] else { panic!("{info}") };
    assert_eq!(broken["file"].as_str(), file.to_str());
    assert!(broken["problem"].as_str().unwrap().contains("cannot load"), "{broken}");
    let rejected = &with_it("explain --json").object()["rejected"];
    assert!(rejected.as_array().unwrap().iter().any(|it| it["candidate"] == "broken"), "{rejected}");
    for arguments in ["info", "explain"] {
        let ended = with_it(arguments);
        assert!(!ended.stderr.contains('\x1b'), "{ended:?}");
        let text = ended.text();
        assert!(text.contains("cannot load") && !text.contains('\x1b'), "{text}");
    }
    with_it("explain --transport broken").assert_fails(2, "cannot load");
}

#[test]
fn the_threshold_table_covers_every_size_by_the_chosen_transport() {
    for (list, lane) in [("mm", "mm/memory"), ("tcp", "tcp/lo"), ("all", "mm/memory")] {
        let explanation = run(&mut laneway(&format!("explain --json --transport {list}"))).object();
        assert_eq!(explanation["control_lane"], lane);
        let mut next = Some(0);
        for row in explanation["thresholds"].as_array().unwrap() {
            assert!(row["first"].as_u64() == next && row["route"].as_str().unwrap().contains(lane), "{explanation}");
            next = row["last"].as_u64().map(|last| last + 1);
        }
        assert_eq!(next, None);
    }
}

#[test]
fn explain_follows_the_settings_and_says_what_it_rejected() {
    let text = run(laneway("explain --transport mm").env("LANEWAY_RENDEZVOUS_THRESHOLD", "3k")).text();
    let row = text.lines().find(|line| line.trim_start().starts_with("3 KiB")).expect(&text);
    assert!(row.contains("rendezvous") && text.contains("leaves it out"), "{text}");
}

#[test]
fn explain_names_each_candidate_when_the_operators_devices_reach_nothing() {
    let ended = run(laneway("explain --transport tcp").env("LANEWAY_DEVICES", "no_such_device"));
    ended.assert_fails(1, "no_such_device");
}

#[test]
fn a_bad_setting_names_its_variable() {
    for arguments in ["info", "explain", "perf"] {
        run(laneway(arguments).env("LANEWAY_LOG", "loud")).assert_fails(2, "LANEWAY_LOG");
    }
}

#[test]
fn the_log_setting_decides_what_reaches_standard_error() {
    let with_log = |level| run(laneway("info --json").env("LANEWAY_LOG", level).env("LANEWAY_PLUGIN_PATH", "/no/such"));
    assert_eq!(with_log("off").stderr, "");
    let ended = with_log("warn");
    assert!(ended.stderr.contains("/no/such"), "{ended:?}");
    assert!(ended.object()["plugins"].is_array());
}
