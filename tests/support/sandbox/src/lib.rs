//! Child processes, namespaces and a log for tests. It knows nothing of Laneway, so that plugins' tests can use it too.

mod calls;
mod child;
mod hosts;
pub mod log;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

pub use calls::forbid;
pub use child::{Child, Line};
pub use hosts::{Host, as_root_of_a_namespace, become_root_of_a_namespace};

/// How long a test waits for a child.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Runs the calling test again as the only one in a new process, where it runs `test`.
///
/// No other test's thread can hold a lock there, so it is safe to fork, and to change or measure the whole process.
pub fn alone(test: impl FnOnce()) {
    const MARK: &str = "LANEWAY_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        end_if_hung();
        return test();
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", "--nocapture", std::thread::current().name().unwrap()])
        .env(MARK, "1")
        .stdin(Stdio::null())
        // If it dies, the kernel hangs up on any child of its group that it had stopped.
        .process_group(0)
        .output()
        .unwrap();
    let text = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat();
    assert!(output.status.success() && text.contains("1 passed"), "{}: {text}", output.status);
    print!("{text}");
}

fn end_if_hung() {
    // SAFETY: this only sets a timer, whose signal ends the process.
    unsafe { libc::alarm(2 * PATIENCE.as_secs() as u32) };
}
