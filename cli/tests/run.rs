//! `laneway run`, with an empty library in place of libucp.

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;
use tempfile::TempDir;

/// A folder with the command in `bin`, and a library at each of `libraries`.
fn installed(name: &str, libraries: &[&str]) -> (TempDir, PathBuf) {
    let root = tempfile::Builder::new().prefix(name).tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for folder in ["bin", "lib/laneway"] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
    }
    for library in libraries {
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-x", "c", "/dev/null", "-o"]).arg(root.path().join(library));
        assert!(compiler.status().unwrap().success());
    }
    let program = root.path().join("bin/laneway");
    fs::hard_link(COMMAND, &program).unwrap();
    (root, program)
}

fn shell(program: &Path, script: &str) -> Command {
    let mut command = command(program, "run -- /bin/sh -c");
    command.arg(script);
    command
}

#[test]
fn the_library_is_preloaded_from_a_build_or_an_archive_and_the_status_is_the_commands() {
    for library in ["bin/libucp.so", "lib/laneway/libucp.so.0"] {
        let (_root, program) = installed("run", &[library]);
        let ended = run(&mut shell(&program, "/bin/cat /proc/$$/maps; exit 42"));
        assert_eq!(ended.code, Some(42));
        assert!(ended.stdout.contains(library), "{}", ended.stdout);
    }
}

#[test]
fn the_users_own_choices_and_preloads_stay() {
    let (_root, program) = installed("run", &["bin/libucp.so"]);
    let mut command = shell(&program, "echo $OMPI_MCA_pml $MPIR_CVAR_NOLOCAL $LD_PRELOAD");
    let said = run(command.env("MPIR_CVAR_NOLOCAL", "0").env("LD_PRELOAD", "libm.so.6")).stdout;
    assert!(said.starts_with("ucx 0 libm.so.6:/") && said.ends_with("/bin/libucp.so\n"), "{said}");
}

#[test]
fn nothing_runs_without_a_library_that_can_be_preloaded() {
    for (name, libraries, remedy) in [("run", &[][..], "cargo build --release"), ("a b", &["bin/libucp.so"], "move it")]
    {
        let (_root, program) = installed(name, libraries);
        let ended = run(&mut shell(&program, "echo ran"));
        assert_eq!((ended.code, ended.stdout.as_str()), (Some(1), ""));
        assert!(ended.stderr.contains(remedy), "{}", ended.stderr);
    }
}

#[test]
fn a_missing_program_is_named_with_a_shells_status() {
    let (_root, program) = installed("run", &["bin/libucp.so"]);
    let ended = run(&mut command(&program, "run /no/such/program --flag"));
    assert!(ended.code == Some(127) && ended.stderr.contains("/no/such/program"), "{}", ended.stderr);
}
