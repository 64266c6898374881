//! The Python package beside Open MPI, with this build's command. `.ci/suites/wheel` runs it, with the wheel's own tests.

mod common;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use common::{COMMAND, ROOT, command, run};

/// Starts Open MPI on Laneway, and then goes past Laneway to the libucp that its argument matches.
const START: &str = "import ctypes, glob, laneway, os, sys
laneway.enable()
from mpi4py import MPI
ucp, context = ctypes.CDLL(glob.glob(sys.argv[1])[0], os.RTLD_DEEPBIND), ctypes.c_void_p()";
const OPEN: &str = "assert ucp.ucp_init_version(1, 19, (ctypes.c_uint64 * 32)(1, 1), None, ctypes.byref(context)) == 0";

#[test]
#[ignore = "needs namespaces, Open MPI and NIXL"]
fn a_bypass_beside_open_mpi_is_told() {
    // As `pip install --target` leaves it.
    let site = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    symlink(format!("{ROOT}/python/laneway"), site.path().join("laneway")).unwrap();
    fs::create_dir(site.path().join("bin")).unwrap();
    for (file, name) in [(COMMAND, "bin/laneway"), (env!("CARGO_BIN_EXE_libucp-laneway"), "bin/libucp-laneway")] {
        fs::hard_link(file, site.path().join(name)).unwrap();
    }
    let clients = format!("{ROOT}/target/clients");
    let warning = |libucp: &str, steps: &[&str]| {
        let mut python = command(Path::new("unshare"), "--map-root-user --net sh -c");
        python.args([r#"ip link set lo up && exec "$@""#, "sh", &format!("{clients}/ompi/bin/python"), "-B", "-c"]);
        python.arg([&[START], steps].concat().join("\n")).arg(format!("{clients}/{libucp}"));
        python.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", site.path()).env("PYTHONPATH", site.path());
        let ended = run(&mut python);
        assert_eq!(ended.code, Some(0), "{ended:?}");
        ended.stderr.lines().find(|line| line.contains("BypassedWarning")).unwrap_or_default().to_owned()
    };
    let (open_mpis, nixls) = ("ompi/lib/libucp.so.0", "wheels/lib/*/site-packages/nixl_cu13.libs/libucp-*");
    assert_eq!([open_mpis, nixls].map(|libucp| warning(libucp, &[])), ["", ""]);
    assert!(warning(open_mpis, &[OPEN]).ends_with("/ompi/lib."));
    assert!(warning(nixls, &[OPEN]).ends_with("/nixl_cu13.libs."));
    assert!(warning(nixls, &[OPEN, "ucp.ucp_cleanup(context)"]).contains("/nixl_cu13.libs"));
}
