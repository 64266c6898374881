//! Running the command with a deadline, away from this machine's settings.

#![allow(dead_code, reason = "each test file uses a part")]

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;

pub const COMMAND: &str = env!("CARGO_BIN_EXE_laneway");
const LIMIT: Duration = Duration::from_secs(60);

pub fn laneway(arguments: &str) -> Command {
    command(Path::new(COMMAND), arguments)
}

pub fn command(program: &Path, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).env_clear().env("LANEWAY_DEVICES", "lo").stdin(Stdio::null());
    command
}

pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < LIMIT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A process that is killed if the test ends first.
pub struct Running {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Running {
        Running::start_with(command, |_| ())
    }

    /// `redirect` may send the output elsewhere.
    pub fn start_with(command: &mut Command, redirect: impl FnOnce(&mut Command)) -> Running {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        redirect(command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()));
        Running { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// Waits until it says where it listens.
    pub fn address(&self) -> String {
        eventually("the listener", || Some(self.stderr().split_once("listening on ")?.1.split_once('\n')?.0.into()))
    }

    pub fn finish(mut self) -> Ended {
        let code = eventually("the command to end", || self.child.try_wait().unwrap()).code();
        Ended { code, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn read(file: &NamedTempFile) -> String {
    let mut text = String::new();
    file.reopen().unwrap().read_to_string(&mut text).unwrap();
    text
}

pub fn run(command: &mut Command) -> Ended {
    Running::start(command).finish()
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn objects(self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn object(self) -> Value {
        let [object] = self.objects().try_into().unwrap();
        object
    }

    #[track_caller]
    pub fn assert_fails(&self, code: i32, words: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(words), "expected {code} and {words:?}: {self:?}");
        assert!(!self.stderr.contains("panicked"), "{self:?}");
    }
}

/// A folder in which the stand-in CUDA driver has the real one's names.
pub struct StandIn(tempfile::TempDir);

impl StandIn {
    pub fn new() -> StandIn {
        StandIn::named(["libcuda.so", "libcuda.so.1"])
    }

    pub fn named(names: [&str; 2]) -> StandIn {
        let library = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
        }
        StandIn(folder)
    }

    pub fn add_to<'c>(&self, command: &'c mut Command) -> &'c mut Command {
        command.env("LD_LIBRARY_PATH", self.0.path())
    }
}

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Builds the plugin `name` from C, into `folder`.
pub fn compile(folder: &Path, name: &str, source: &str, definitions: &[String]) -> PathBuf {
    let library = folder.join(format!("liblaneway_{name}.so"));
    let mut cc = Command::new("cc");
    cc.current_dir(ROOT).args([
        "-shared",
        "-fPIC",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Iplugin-api/include",
        source,
        "-o",
    ]);
    run(cc.arg(&library).args(definitions)).text();
    library
}
