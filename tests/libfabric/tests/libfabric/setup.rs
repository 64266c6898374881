//! A process with one libfabric, on a network with nothing but loopback.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use laneway_conformance::Subject;
use laneway_testing::pair::{DEADLINE, settings};
use laneway_testing::sandbox::{Host, as_root_of_a_namespace};

use crate::processes::Changes;

/// A file that the suite has put in `target`.
pub fn installed(file: &str) -> PathBuf {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(file);
    file.canonicalize().unwrap_or_else(|_| panic!("{} is missing; .ci/suites/libfabric makes it", file.display()))
}

pub fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: these tests have their process alone, and no other thread yet.
    unsafe { std::env::set_var(name, value) };
}

/// Makes a file the process's libfabric.
pub fn load(file: &Path) {
    let name = CString::new(file.as_os_str().as_bytes()).unwrap();
    // SAFETY: it is libfabric, or stands in for it.
    assert!(!unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }.is_null(), "cannot load {file:?}");
}

/// A sysfs with these folders.
pub fn pretend(folders: &[&str]) -> tempfile::TempDir {
    let sysfs = tempfile::tempdir().unwrap();
    folders.iter().for_each(|folder| std::fs::create_dir_all(sysfs.path().join(folder)).unwrap());
    set_variable("SYSFS_PATH", sysfs.path());
    sysfs
}

/// Runs a test with the settings for one provider of libfabric 2.6. efa, cxi and opx are `strict.c`'s.
pub fn on(provider: &str, test: impl FnOnce(Changes)) {
    as_root_of_a_namespace(|| {
        let (_host, real) = (Host::make(), installed("libfabric/lib/libfabric.so.1"));
        let adapter = match provider {
            "efa" => Some("bus/pci/drivers/efa/0000:00:06.0"),
            "cxi" => Some("class/cxi/cxi0"),
            "opx" => Some("bus/pci/drivers/hfi1/0000:00:06.0"),
            _ => None,
        };
        let _sysfs = pretend(adapter.as_slice());
        set_variable("STRICT_REAL", &real);
        set_variable("STRICT_AS", provider);
        load(&if adapter.is_some() { installed("libfabric-strict.so") } else { real });
        test(&[("transports", "libfabric"), ("libfabric.providers", provider), ("devices", "all")]);
    });
}

/// Makes a module with a test of `$test` on each provider.
macro_rules! on_each {
    ($test:ident) => { crate::setup::on_each!($test: tcp, shm, udp, efa, cxi, opx); };
    ($test:ident: $($provider:ident),*) => {
        mod $test {$(
            #[test]
            #[ignore = "needs libfabric"]
            fn $provider() {
                crate::setup::on(stringify!($provider), super::$test);
            }
        )*}
    };
}

pub(crate) use on_each;

/// Holds the first device that the settings allow to the suite that every plugin must pass.
pub fn conforms(changes: Changes) {
    let settings = settings(changes);
    // SAFETY: the plugin is built with this very ABI.
    let subject = |device| unsafe { Subject::link(laneway_libfabric::entry, device) }.unwrap();
    let devices = subject("").with_settings(settings.clone()).devices().unwrap();
    let device = devices.iter().find(|device| settings.devices().allows(&device.name)).unwrap();
    let report = subject(&device.name).with_settings(settings).with_patience(DEADLINE).run();
    assert!(report.conforms(), "{report}");
}
