//! The wheel, in an environment that `.ci/suites/wheel` has made outside the checkout, at a path with a space.

use laneway_install_tests::{assert_says, quoted};
use laneway_ucp_tests::{on_laneway, shell};

/// Runs the program that follows as a notebook would. Its workers are never told to call `enable`.
const ENABLED: &str = r#"python -W error::RuntimeWarning -c 'import laneway, runpy, sys
laneway.enable()
runpy.run_path(sys.argv.pop(1), run_name="__main__")'"#;
const LAUNCHED: &str = "laneway run -- python";
const AGENT: &str = "import nixl_cu13; agent = nixl_cu13.nixl_agent('one')";

fn given(name: &str) -> String {
    std::env::var(format!("LANEWAY_TEST_{name}")).expect("run .ci/suites/wheel")
}

/// The script, with no other Laneway than the environment's on its path.
fn inside(script: &str) -> String {
    format!("PATH='{}/bin':/usr/sbin:/usr/bin:/sbin:/bin\n{script}", given("ENVIRONMENT"))
}

/// What Python prints for this program, if it is started by these words.
fn says(start: &str, program: &str) -> String {
    shell(100, &[("LANEWAY_LOG", "info"), ("PROGRAM", program)], &inside(&format!(r#"{start} -c "$PROGRAM""#)))
}

#[test]
#[ignore = "needs the wheel"]
fn the_command_runs_with_each_plugin_from_its_file() {
    assert_says(&given("WHEEL"), &["-py3-none-manylinux2014_"]);
    let said = shell(100, &[], &inside("laneway info; laneway perf --size 8,1M --time 10ms --check; man laneway-run"));
    assert_says(&said, &["environment/lib/laneway/liblaneway_mm.so", "mm/memory", "tcp/lo", "built for UCX"]);
    assert!(!said.contains("cannot load it") && !said.contains("built in"), "{said}");
}

#[test]
#[ignore = "needs the wheel and NIXL"]
fn nixl_moves_a_cache_either_way() {
    let job = |start| format!("{start} \"$PROGRAMS/kv_transfer.py\" --layers 4 --seconds 0 --shapes 256x4099\n");
    let script = format!("export NIXL_UCX_DEEPBIND=1\n{}", [LAUNCHED, ENABLED].map(job).concat());
    for said in on_laneway(200, 4, &inside(&script)) {
        assert!(said.matches(r#""right": true"#).count() == 4 && !said.contains("Bypassed"), "{said}");
    }
}

#[test]
#[ignore = "needs the wheel, UCXX and Dask"]
fn dask_and_the_workers_that_it_starts_compute_on_laneway() {
    for said in on_laneway(200, 3, &inside(&format!("{ENABLED} \"$PROGRAMS/dask_over_ucxx.py\""))) {
        assert!(said.contains("the job is right") && !said.contains("Bypassed"), "{said}");
    }
}

#[test]
#[ignore = "needs the wheel and NIXL"]
fn enable_sets_what_run_does_and_may_be_repeated() {
    let enable = quoted("docs/python.md", "A notebook", "python");
    let print = "import os; print(sorted(it for it in os.environ.items() if it[0] not in ('_', 'PROGRAM')))";
    let [enabled, launched] = [("python", format!("{enable}{enable}{print}")), (LAUNCHED, print.into())]
        .map(|(start, program)| says(&format!("cd /; XDG_CACHE_HOME=$HOME {start}"), &program));
    let without_scratch = |said: &str| {
        let home = said.split_once("('HOME', '").unwrap().1.split('\'').next().unwrap();
        said.replace(home, "")
    };
    assert_eq!(without_scratch(&enabled), without_scratch(&launched));

    let another =
        r#"mkdir copy; cp "$(command -v laneway)" "$(command -v libucp-laneway)" copy; copy/laneway run python"#;
    for (start, first) in [("python", &*enable), (LAUNCHED, ""), (another, "")] {
        let said = says(start, &format!("{first}{AGENT}\n{enable}"));
        assert!(said.contains("libucp is Laneway") && !said.contains("Bypassed"), "{said}");
    }
}

#[test]
#[ignore = "needs the wheel, NIXL and UCXX"]
fn enable_says_that_it_came_too_late_and_changes_nothing() {
    let fork_server = "import multiprocessing; multiprocessing.get_context('forkserver').Pool(1).terminate()";
    for (before, cause) in [(AGENT, "libs/libucp-"), ("import ucxx", "libucx/lib/libucp"), (fork_server, "fork server")]
    {
        let program = format!(
            "{before}\nimport laneway, os\ntry: laneway.enable()\n\
            except laneway.TooLateError as error: print(error, 'LD_PRELOAD' in os.environ)"
        );
        assert_says(&says("python", &program), &[cause, "Restart Python", "False"]);
    }
}

#[test]
#[ignore = "needs the wheel, UCXX and IPython"]
fn a_bypass_is_told_once_at_exit_or_after_its_cell() {
    let enable = "import laneway, os; laneway.enable()";
    // NIXL does the same if it is told to, but then crashes, with or without Laneway.
    let deep = "import ctypes, libucx
ucp = ctypes.CDLL(libucx.__path__[0] + '/lib/libucp.so', os.RTLD_DEEPBIND)
assert ucp.ucp_init_version(1, 19, (ctypes.c_uint64 * 32)(1, 1), None, ctypes.byref(ctypes.c_void_p())) == 0";
    let said = says("python", &format!("{enable}; {deep}"));
    assert!(said.contains("UCX itself runs in this process") && !said.contains("libucp is Laneway"), "{said}");

    let cells = ["os.environ['LD_PRELOAD'] += ':libm.so.6'", "del os.environ['LD_PRELOAD']", "pass"];
    let cells = cells.map(|cell| format!("shell.run_cell({cell:?}); print('ran', flush=True)\n")).concat();
    let said = says(
        "python",
        &format!("import IPython; shell = IPython.InteractiveShell.instance()\nshell.run_cell({enable:?})\n{cells}"),
    );
    let told: Vec<_> =
        said.split("ran\n").map(|part| part.matches("BypassedWarning: LD_PRELOAD has").count()).collect();
    assert_eq!(told, [0, 1, 0, 0], "{said}");
}

#[test]
#[ignore = "needs the wheel"]
fn enable_finds_its_own_command_wherever_pip_has_put_it() {
    let program = "import laneway, os; laneway.enable(); os.system('grep -m 1 libucp /proc/self/maps')";
    for (option, site) in [("--target", "."), ("--prefix", "lib/python*/site-packages")] {
        let install = format!("pip install --quiet --ignore-installed {option} other '{}'", given("WHEEL"));
        let said = says(&format!("{install}; PYTHONPATH=$(echo other/{site}) python"), program);
        assert_says(&said, &["/other/bin/libucp-laneway"]);
    }
}

#[test]
#[ignore = "needs the wheel and Open MPI"]
fn mpi4py_runs_on_laneway_and_is_not_taken_for_a_bypass() {
    let script = r#"PYTHONPATH=$(python -c 'import site; print(*site.getsitepackages())') "$OMPI/bin/mpiexec" -n 2 \
        "$OMPI/bin/python" -c 'import laneway; laneway.enable(); from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2'"#;
    for said in on_laneway(100, 2, &inside(script)) {
        assert!(!said.contains("Bypassed"), "{said}");
    }
}

#[test]
#[ignore = "needs the wheel and both versions of Open MPI"]
fn ranks_on_another_host_get_the_library_from_a_path_with_a_space() {
    let script = r#"add_host_elsewhere
        for launcher in mpiexec.openmpi "$OMPI/bin/mpiexec"; do
            laneway run -- "$launcher" -H localhost,elsewhere -n 2 grep -m 1 libucp /proc/self/maps
        done"#;
    let said = shell(60, &[], &inside(script));
    assert_eq!(said.matches("an environment/bin/libucp-laneway").count(), 4, "{said}");
}
