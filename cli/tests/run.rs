//! `laneway run`, with an empty library in place of libucp.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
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
fn the_library_is_preloaded_from_any_installation_and_the_status_is_the_commands() {
    for library in ["bin/libucp.so", "bin/libucp-laneway", "lib/laneway/libucp.so.0"] {
        let (_root, program) = installed("run", &[library]);
        let ended = run(&mut shell(&program, "/bin/cat /proc/$$/maps; exit 42"));
        assert_eq!(ended.code, Some(42));
        assert!(ended.stdout.contains(library), "{}", ended.stdout);
    }
}

/// The variables that differ from those given, as the command sees them.
fn changes(program: &Path, arguments: &[&str], given: &[(&str, &str)]) -> BTreeMap<String, String> {
    let mut command = Command::new(program);
    command.env_clear().envs(given.iter().copied()).args(["run", "/bin/sh", "-c", "/bin/cat /proc/$$/environ"]);
    let said = run(command.args(arguments)).stdout;
    let variables = said.split('\0').filter_map(|it| it.split_once('=')).filter(|it| !given.contains(it));
    let root = program.ancestors().nth(2).unwrap().to_str().unwrap();
    variables.map(|(name, value)| (name.into(), value.replace(root, ""))).collect()
}

const AGENT: &str = "OMPI_MCA_orte_fork_agent";
const PASSED: &str = "PMIX_MCA_pmdl_ompi_include_envars";

#[test]
fn only_what_loads_the_library_is_set() {
    let (_root, program) = installed("run", &["bin/libucp.so"]);
    let expected = [
        ("LD_PRELOAD", "/bin/libucp.so"),
        ("MPIR_CVAR_CH4_NETMOD", "ucx"),
        ("NIXL_UCX_DEEPBIND", "0"),
        (AGENT, "/bin/laneway run --fork-agent --"),
        ("OMPI_MCA_pml", "ucx"),
        ("OMPI_MCA_pml_ucx_tls", "any"),
        (PASSED, "OMPI_*,OPAL_*,LD_PRELOAD,LANEWAY_*,NIXL_UCX_DEEPBIND"),
    ];
    let expected = BTreeMap::from(expected.map(|(name, value)| (name.into(), value.into())));
    assert_eq!(changes(&program, &[], &[]), expected);

    let inner = format!("{} run /usr/bin/env", program.display());
    let nested = run(&mut shell(&program, &inner)).stdout;
    assert_eq!(["libucp.so", "--fork-agent", "LANEWAY_*"].map(|it| nested.matches(it).count()), [1; 3], "{nested}");
}

#[test]
fn the_users_own_choices_and_preloads_stay() {
    let (_root, program) = installed("run", &["bin/libucp.so"]);
    let choices = [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_pml_ucx_tls", "tcp"), ("MPICH_CH4_NETMOD", "ofi")];
    let lists = [("LD_PRELOAD", "libm.so.6"), (AGENT, "nice -n 1"), (PASSED, "OMPI_*,MINE")];
    let set = changes(&program, &[], &[choices, lists].concat());
    assert_eq!(set.keys().collect::<Vec<_>>(), ["LD_PRELOAD", "NIXL_UCX_DEEPBIND", AGENT, PASSED]);
    assert_eq!(set["LD_PRELOAD"], "libm.so.6:/bin/libucp.so");
    assert_eq!(set[AGENT], "/bin/laneway run --fork-agent -- nice -n 1");
    assert!(set[PASSED].starts_with("OMPI_*,MINE,LD_PRELOAD,"), "{set:?}");
}

#[test]
fn open_mpi_5_gets_libucc_unless_the_user_has_chosen_its_collectives() {
    let (root, program) = installed("run", &["bin/libucp.so", "lib/laneway/libucc.so.1"]);
    let launcher = |name: &str, file: &str| {
        let [link, file] = [name, file].map(|it| root.path().join("bin").join(it));
        fs::hard_link(&program, &file).and_then(|()| symlink(file, &link)).unwrap();
        link.to_str().unwrap().to_owned()
    };
    let (five, four) = (launcher("mpiexec", "mpirun"), launcher("mpiexec.four", "orterun"));
    let set = changes(&program, &[&five, "--mca", "pml", "ucx"], &[("OMPI_MCA_coll_ucc_priority", "5")]);
    assert_eq!(set["LD_PRELOAD"], "/bin/libucp.so:/lib/laneway/libucc.so.1");
    assert!(set["OMPI_MCA_coll_ucc_enable"] == "1" && !set.contains_key("OMPI_MCA_coll_ucc_priority"), "{set:?}");
    for (arguments, given) in [
        (&[&four[..]][..], &[][..]),
        (&[&five, "--mca", "coll_ucc_enable", "1"], &[]),
        (&[&five, "-mca", "pml", "ob1"], &[]),
        (&[&five], &[("OMPI_MCA_coll", "^han")]),
    ] {
        let set = changes(&program, arguments, given);
        assert!(!format!("{set:?}").contains("ucc"), "{arguments:?} {given:?}: {set:?}");
    }
}

#[test]
fn no_variable_hides_a_choice_in_open_mpis_files_but_for_a_sites_pml() {
    let (root, program) = installed("run", &["bin/libucp.so"]);
    let write = |file: &str, text: &str| {
        let file = root.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, text).unwrap();
        file.to_str().unwrap().to_owned()
    };
    let launcher = root.path().join("bin/mpiexec.openmpi");
    fs::hard_link(&program, &launcher).unwrap();
    let (launcher, home) = (launcher.to_str().unwrap(), [("HOME", root.path().to_str().unwrap())]);

    write("etc/openmpi-mca-params.conf", "pml = ^ucx\norte_fork_agent = old\norte_fork_agent=site -v # why\n");
    write("etc/pmix-mca-params.conf", "# pmdl_ompi_include_envars = NO\npmdl_ompi_include_envars = SITE_*\n");
    let set = changes(&program, &[launcher], &home);
    assert!(set["OMPI_MCA_pml"] == "ucx" && set[AGENT].ends_with("-- site -v"), "{set:?}");
    assert!(set[PASSED].starts_with("SITE_*,LD_PRELOAD,"), "{set:?}");

    let tuned = write("tuned", "-x A=1 --mca pml cm -mca orte_fork_agent \"tuned -v\" -x B\n");
    let set = changes(&program, &[launcher, "--tune", &tuned], &home);
    assert!(!set.contains_key("OMPI_MCA_pml") && set[AGENT].ends_with("-- tuned -v"), "{set:?}");

    write(".openmpi/mca-params.conf", "pml = ob1\norte_fork_agent = mine\n");
    let set = changes(&program, &[launcher], &home);
    assert!(!set.contains_key("OMPI_MCA_pml") && set[AGENT].ends_with("-- mine"), "{set:?}");
}

#[test]
fn nixl_is_kept_from_binding_to_its_own_ucx() {
    let (_root, program) = installed("run", &["bin/libucp.so"]);
    let set = changes(&program, &[], &[("NIXL_UCX_DEEPBIND", "1"), ("NIXL_UCX_EXPECTED_SONAME", "libucp-nixl")]);
    assert_eq!([&set["NIXL_UCX_DEEPBIND"], &set["NIXL_UCX_EXPECTED_SONAME"]], ["0", "/bin/libucp.so"]);
}

#[test]
fn python_is_told_just_what_a_program_is_given() {
    let (root, program) = installed("run", &["bin/libucp.so"]);
    let given = [("LD_PRELOAD", "libm.so.6"), (AGENT, "nice\n-n=1")];
    let said = run(command(&program, "run --describe -- python").env_clear().envs(given)).stdout;
    let said = said.replace(root.path().to_str().unwrap(), "");
    let fields: Vec<_> = said.split_terminator('\0').collect();
    let variables = fields[1..].chunks(2).map(|pair| (pair[0].into(), pair[1].into()));
    assert_eq!((fields[0], variables.collect()), ("/bin/libucp.so", changes(&program, &[], &given)));
}

#[track_caller]
fn assert_refused(command: &mut Command, words: &str) {
    let ended = run(command);
    assert!(ended.code == Some(1) && ended.stdout.is_empty(), "{:?}: {}", ended.code, ended.stdout);
    assert!(ended.stderr.contains(words), "{}", ended.stderr);
}

#[test]
fn nothing_runs_without_a_library() {
    let (_root, program) = installed("run", &[]);
    assert_refused(&mut shell(&program, "echo ran"), "cargo build --release");
}

/// A folder with these rights, in one that is private.
fn folder(mode: u32) -> (TempDir, PathBuf) {
    let outer = TempDir::new().unwrap();
    let folder = outer.path().join("folder");
    fs::create_dir(&folder).and_then(|()| fs::set_permissions(&folder, PermissionsExt::from_mode(mode))).unwrap();
    (outer, folder)
}

/// It starts a rank as Open MPI 4 does on another host: by the agent's words, with none of the launcher's variables.
const ON_BOTH_HOSTS: &str = r#"echo "$LD_PRELOAD"; /bin/grep -m 1 libucp /proc/$$/maps
    unset LD_PRELOAD; $OMPI_MCA_orte_fork_agent /bin/grep -m 1 libucp /proc/self/maps"#;

#[test]
fn a_path_that_the_loader_would_split_is_named_by_a_link() {
    let (_outer, home) = folder(0o755);
    let mut links = Vec::new();
    for name in ["a b", "a:b", "$ORIGIN;'\"*"] {
        let (root, program) = installed(name, &["lib/laneway/libucp.so.0"]);
        let [first, second] = [(); 2].map(|()| run(shell(&program, ON_BOTH_HOSTS).env("HOME", &home)));
        let library = format!("{}/lib/laneway/libucp.so.0", root.path().display());
        assert_eq!((first.stdout.matches(&library).count(), &*first.stderr), (2, ""), "{}", first.stdout);
        let [link, again] = [first, second].map(|it| PathBuf::from(it.stdout.lines().next().unwrap()));
        assert!(link == again && link.starts_with(home.join(".cache/laneway")) && !links.contains(&link), "{link:?}");
        links.push(link);
    }
}

#[test]
fn the_link_goes_to_the_first_place_that_will_do() {
    let (root, program) = installed("a b", &["bin/libucp.so"]);
    let [(_a, cache), (_b, home), (_c, runtime), (_d, open)] = [0o700, 0o700, 0o700, 0o1777].map(folder);
    for (given, expected) in [
        ([&*cache, &home, &runtime], &cache),
        ([&*open, &home, &runtime], &home),
        ([Path::new("relative"), root.path(), &runtime], &runtime),
    ] {
        let variables = ["XDG_CACHE_HOME", "HOME", "XDG_RUNTIME_DIR"].into_iter().zip(given);
        let link = run(shell(&program, "echo $LD_PRELOAD").envs(variables)).stdout;
        assert!(Path::new(&link).starts_with(expected), "{given:?} gave {link}");
    }
}

#[test]
fn no_link_goes_where_a_stranger_could_replace_it() {
    let (_root, program) = installed("a b", &["bin/libucp.so"]);
    let refused = |cache: &Path, words| assert_refused(shell(&program, "echo ran").env("XDG_CACHE_HOME", cache), words);
    assert_refused(&mut shell(&program, "echo ran"), "set XDG_CACHE_HOME");

    let [(_a, sticky), (_b, open), (_c, home), (_d, shared)] = [0o1777, 0o777, 0o700, 0o770].map(folder);
    refused(&sticky, "anyone can write");
    refused(&open.join("mine"), "anyone can write");
    symlink(open.join("mine"), home.join("behind")).unwrap();
    refused(&home.join("behind"), "anyone can write");
    symlink(shared, home.join("laneway")).unwrap();
    refused(&home, "others can write");

    let link = run(shell(&program, "printf %s $LD_PRELOAD").env("HOME", &home)).stdout;
    fs::remove_file(&link).and_then(|()| symlink("/bin/sh", &link)).unwrap();
    refused(&home.join(".cache"), "is in the way");
}

#[test]
fn a_missing_program_is_named_with_a_shells_status() {
    let (_root, program) = installed("run", &["bin/libucp.so"]);
    let ended = run(&mut command(&program, "run /no/such/program --flag"));
    assert!(ended.code == Some(127) && ended.stderr.contains("/no/such/program"), "{}", ended.stderr);
}

#[test]
fn a_report_has_the_bytes_of_each_lane_and_the_falls() {
    let (_root, program) = installed("report", &["bin/libucp.so"]);
    let perf = format!("run --report -- {COMMAND} perf tag_bw --transport tcp --size 1M -n 100");
    let ended = run(&mut command(&program, &perf));
    let says = |words: &str| ended.stderr.lines().any(|line| line.starts_with("laneway: ") && line.contains(words));
    // A tenth as many warm up.
    assert!(says("2 processes sent ") && says("tcp/lo: 110 MiB sent, 110 MiB received"), "{ended:?}");
    assert!(says("nothing fell to a slower route") && !says("missing") && ended.code == Some(0), "{ended:?}");

    let ended = run(command(&program, &perf.replace("1M", "2k")).env("LANEWAY_UNEXPECTED_LIMIT", "0"));
    let is_fall = |line: &str| line.starts_with("laneway: pid ") && line.contains("holds sends up");
    assert!(ended.stderr.lines().any(is_fall) && !ended.stderr.contains("nothing fell"), "{ended:?}");
}

#[test]
fn a_report_says_why_nothing_was_carried_and_passes_signals_and_the_status_on() {
    let (_root, program) = installed("report", &["bin/libucp.so"]);
    let reported = |script: &str| {
        let mut command = command(&program, "run --report -- /bin/sh -c");
        Running::start(command.arg(script))
    };
    reported("exit 42").finish().assert_fails(42, "carried nothing on this host, where no process made a worker");
    let sleeper = reported("exec /bin/sleep 60");
    await_supervision(&sleeper);
    kill_process(Pid::from_child(&sleeper.child), Signal::TERM).unwrap();
    sleeper.finish().assert_fails(128 + libc::SIGTERM, "carried nothing");
    run(&mut command(&program, "run --report -- /no/such/program")).assert_fails(127, "cannot run");
}

fn await_supervision(reporter: &Running) {
    let call = || fs::read_to_string(format!("/proc/{}/syscall", reporter.child.id())).unwrap();
    eventually("the wait", || call().starts_with(&format!("{} ", libc::SYS_rt_sigtimedwait)).then_some(()));
}

#[test]
fn the_child_of_a_report_gets_each_signal_once_whether_or_not_it_was_for_the_group() {
    const SCRIPT: &str =
        "for it in HUP USR1 USR2; do trap \"echo $it\" $it; done; echo up; while :; do /bin/sleep 0.01; done";
    let (root, program) = installed("report", &["bin/libucp.so"]);
    for (wrapper, is_in_group) in [("", true), ("/usr/bin/setsid", false)] {
        let mut command = command(&program, &format!("run --report -- {wrapper} /bin/sh -c"));
        let running = Running::start(command.arg(SCRIPT).env("TMPDIR", root.path()).process_group(0));
        let reporter = Pid::from_child(&running.child);
        let heard = |count| eventually("the child", || Some(running.stdout()).filter(|it| it.lines().count() >= count));
        heard(1);
        await_supervision(&running);

        // The child takes its own copies first, or the kernel could merge those that are passed on with them.
        kill_process(reporter, Signal::STOP).unwrap();
        for (signal, lines) in [(Signal::HUP, 2), (Signal::USR1, 3)] {
            kill_process_group(reporter, signal).unwrap();
            if is_in_group {
                heard(lines);
            }
        }
        kill_process(reporter, Signal::CONT).unwrap();
        heard(3);
        for (signal, lines) in [(Signal::USR2, 4), (Signal::USR1, 5)] {
            kill_process(reporter, signal).unwrap();
            heard(lines);
        }
        // A shell may run one trap inside another, so the order does not count.
        let said = running.stdout();
        assert_eq!(["HUP", "USR1", "USR2"].map(|name| said.matches(name).count()), [1, 2, 1], "{wrapper}: {said}");
    }
}
