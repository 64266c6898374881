//! Libraries on the plugin path.

use std::path::{Path, PathBuf};

use laneway::{Context, Error, PluginInfo};
use laneway_testing::pair::settings;
use laneway_testing::sandbox::alone;

use crate::rig::*;

/// Cargo leaves each plugin's library beside the test's executable.
fn built(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("liblaneway_{name}.so"))
}

fn open(folder: &Path, transports: &str) -> laneway::Result<Context> {
    laneway::open_with(settings(&[("plugin_path", folder.to_str().unwrap()), ("transports", transports)]))
}

fn named<'c>(context: &'c Context, name: &str) -> Vec<&'c PluginInfo> {
    context.plugins().iter().filter(|plugin| plugin.name == name).collect()
}

/// Talks by one transport to a peer that has only the built-in plugins.
fn talk(context: &Context, transport: &str) {
    let ours = context.worker().unwrap();
    let (mut peer, endpoint) = connected_peer(&ours, &[("transports", transport)], |worker, _, line| {
        echo(worker);
        serve_and_hear(worker, line);
    });
    try_out(&ours, endpoint);
    assert_says(endpoint.route(8).unwrap(), &[transport]);
    peer.line.say(b"exit");
    peer.join();
}

#[test]
fn a_plugin_on_the_path_wins_over_the_built_in_one() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| folder.path().join(format!("liblaneway_{name}.so"));
        ["mm", "tcp"].into_iter().for_each(|name| _ = std::fs::copy(built(name), file(name)).unwrap());
        let context = open(folder.path(), "all").unwrap();
        for name in ["mm", "tcp"] {
            let [plugin] = named(&context, name)[..] else { panic!("{context:?}") };
            assert_eq!((&plugin.file, &plugin.problem), (&Some(file(name)), &None));
            talk(&context, name);
        }
        assert_eq!(named(&context, "self")[0].file, None);
    });
}

#[test]
fn a_broken_file_is_skipped_with_its_reason_and_the_built_in_plugin_serves() {
    alone(|| {
        take_warnings();
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("liblaneway_tcp.so");
        std::fs::write(&file, "not a library").unwrap();
        for transports in ["all", "tcp"] {
            let context = open(folder.path(), transports).unwrap();
            let [broken, built_in] = named(&context, "tcp")[..] else { panic!("{context:?}") };
            assert_eq!((broken.file.as_ref(), &built_in.file, &built_in.problem), (Some(&file), &None, &None));
            let problem = broken.problem.as_ref().unwrap();
            assert_says(problem, &["cannot load it", "too short"]);
            let [warning] = &take_warnings()[..] else { panic!("there is not one warning") };
            assert_says(warning, &[file.to_str().unwrap(), problem]);
            talk(&context, "tcp");
        }
    });
}

#[test]
fn a_broken_file_that_nothing_replaces_is_an_error_only_when_asked_for_by_name() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("liblaneway_vendor.so");
        std::fs::copy(built("self"), &file).unwrap();
        for transports in ["all", "mm,tcp", "^vendor"] {
            let context = open(folder.path(), transports).unwrap();
            assert_says(named(&context, "vendor")[0].problem.as_ref().unwrap(), &["laneway_plugin_vendor"]);
        }
        let error = open(folder.path(), "vendor,tcp").unwrap_err();
        assert!(matches!(error, Error::Settings(_)));
        assert_says(error, &["transports", file.to_str().unwrap(), "laneway_plugin_vendor"]);
    });
}
