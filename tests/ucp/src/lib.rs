//! Runs UCX's clients on the release build of Laneway's libucp. `.ci/suites/ucp` installs them.
//!
//! A job is a shell script. It has a network with only loopback, a scratch folder, and no process that outlives it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The values of `UCX_TLS` that each client is run with, and the plugin that must then carry its messages.
pub const TRANSPORTS: [(&str, &str); 2] = [("sm,self", "mm"), ("tcp,self", "tcp")];

const PRELUDE: &str = include_str!("prelude.sh");

fn folder(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    path.canonicalize().unwrap_or_else(|cause| panic!("{}: {cause}; run .ci/suites/ucp", path.display()))
}

/// Runs a script, which must succeed within `seconds`, and returns all that it printed.
#[track_caller]
pub fn shell(seconds: u32, variables: &[(&str, &str)], script: &str) -> String {
    let scratch = tempfile::tempdir().unwrap();
    let output = Command::new("timeout")
        .args(["--signal=KILL", &seconds.to_string()])
        .args(["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"])
        .args(["bash", "-c", &format!("{PRELUDE}\n{script}")])
        .env_clear()
        .envs(["HOME", "TMPDIR"].map(|name| (name, scratch.path())))
        .env("BUILD", folder("../../target/release"))
        .env("CLIENTS", folder("../../target/clients"))
        .env("PROGRAMS", folder("programs"))
        .envs(variables.iter().copied())
        .current_dir(&scratch)
        .stdin(Stdio::null())
        .output()
        .expect("cannot run timeout");
    let text = String::from_utf8_lossy(&output.stdout).into_owned() + &String::from_utf8_lossy(&output.stderr);
    let said: Vec<_> = text.lines().filter(|line| !line.contains(" INFO ")).collect();
    assert!(output.status.success(), "{script}\nwith {variables:?} ended with {}:\n{}", output.status, said.join("\n"));
    text
}

/// Runs a script over each transport, and returns what it printed each time.
///
/// The loader passes over a library silently, and MPI libraries have transports of their own. So the log must show
/// that Laneway ran in this many processes, and carried messages on that transport alone.
#[track_caller]
pub fn on_laneway(seconds: u32, processes: usize, script: &str) -> [String; 2] {
    TRANSPORTS.map(|(list, plugin)| {
        let text = shell(seconds, &[("UCX_TLS", list), ("LANEWAY_LOG", "info")], script);
        let after = |mark| text.lines().filter_map(move |line| Some(line.split_once(mark)?.1));
        let before = |line| Some(str::split_once(line, ": libucp is Laneway")?.0.rsplit_once("pid ")?.1);
        let loaded: BTreeSet<_> = text.lines().filter_map(before).collect();
        assert_eq!(loaded.len(), processes, "Laneway ran in {loaded:?}:\n{text}");
        let used = after("an endpoint sent").filter(|rest| !rest.starts_with(" 0 messages (0 bytes) and received 0 "));
        let lanes = used.flat_map(|rest| rest.split(['[', ' ']).filter_map(|word| Some(word.split_once('/')?.0)));
        assert_eq!(lanes.filter(|&lane| lane != "self").collect::<BTreeSet<_>>(), [plugin].into(), "{text}");
        text
    })
}
