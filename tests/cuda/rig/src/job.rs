//! Running a function as several processes, which are this program again.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use laneway_testing::pair::DEADLINE;

use crate::vendor::KIND;

const RANK: &str = "LANEWAY_TEST_RANK";
const FOLDER: &str = "LANEWAY_TEST_FOLDER";

/// What a job runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    /// NVIDIA's own driver.
    Real,
    Cuda,
    Hip,
    /// A stand-in for each vendor, which are two machines.
    Mixed,
}

impl Platform {
    fn install(self, folder: &Path) {
        let library = env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
        let link =
            |file: &Path, names: &[&str]| names.iter().for_each(|name| symlink(file, folder.join(name)).unwrap());
        let (cuda, hip) = (["libcuda.so", "libcuda.so.1"], ["libamdhip64.so.6", "libhiprtc.so.6"]);
        match self {
            Platform::Real => {}
            Platform::Cuda => link(&library, &cuda),
            Platform::Hip => link(&library, &[cuda[0], hip[0], hip[1]]),
            Platform::Mixed => {
                fs::copy(&library, folder.join(hip[0])).unwrap();
                link(Path::new(hip[0]), &hip[1..]);
                link(&library, &cuda);
            }
        }
    }
}

/// One process of a job.
pub struct Rank {
    pub index: usize,
    count: usize,
    folder: PathBuf,
    round: Cell<u32>,
}

impl Rank {
    /// Waits for every rank to get here, doing something `meanwhile`, and returns what each has brought.
    #[track_caller]
    pub fn gather(&self, bytes: &[u8], mut meanwhile: impl FnMut()) -> Vec<Vec<u8>> {
        let round = self.round.replace(self.round.get() + 1);
        let file = |rank| self.folder.join(format!("{round}-{rank}"));
        let draft = file(self.index).with_extension("draft");
        fs::write(&draft, bytes).and_then(|()| fs::rename(draft, file(self.index))).unwrap();
        let start = Instant::now();
        while !(0..self.count).all(|rank| file(rank).exists()) {
            assert!(start.elapsed() < DEADLINE, "another rank has not come");
            meanwhile();
        }
        (0..self.count).map(|rank| fs::read(file(rank)).unwrap()).collect()
    }

    /// Waits for every rank to get here, without polling.
    #[track_caller]
    pub fn meet(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        self.gather(bytes, || thread::sleep(Duration::from_micros(200)))
    }

    /// Makes the stand-in `libgdrapi.so.2` as well, for the contexts that any rank opens from now on.
    pub fn install_gdrcopy(&self) {
        if self.index == 0 {
            symlink("libcuda.so.1", self.folder.join("libgdrapi.so.2")).unwrap();
        }
        self.meet(&[]);
    }

    /// Makes `libcuda.so` a library that is never initialised, as the toolkit's stub is. For a job of one rank.
    pub fn install_stub(&self) {
        let stub = self.folder.join("libcuda.so");
        fs::remove_file(&stub).and_then(|()| fs::copy(self.folder.join("libcuda.so.1"), stub)).unwrap();
    }

    /// Ends this process as a crash would, which the job does not count as a failure.
    pub fn die(&self) {
        fs::write(self.folder.join(format!("done-{}", self.index)), "").unwrap();
        // SAFETY: the call has no conditions.
        unsafe { libc::raise(libc::SIGKILL) };
    }
}

/// Runs `body` in `count` processes. `test` is the calling test's path, by which they find their way here.
pub fn run(test: &str, count: usize, platform: Platform, body: fn(&Rank)) {
    if let (Ok(index), Some(folder)) = (env::var(RANK), env::var_os(FOLDER)) {
        let rank = Rank { index: index.parse().unwrap(), count, folder: folder.into(), round: Cell::new(0) };
        body(&rank);
        return fs::write(rank.folder.join(format!("done-{index}")), "").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let (folder, name) = (folder.path(), test.split_once("::").unwrap().1);
    platform.install(folder);
    let mut ranks: Vec<_> = (0..count).map(|index| start(name, index, folder, platform)).collect();
    let is_done = |index| folder.join(format!("done-{index}")).exists();
    let deadline = Instant::now() + 3 * DEADLINE;
    while Instant::now() < deadline {
        let exited: Vec<_> = (0..count).filter(|&index| ranks[index].try_wait().unwrap().is_some()).collect();
        if exited.len() == count || !exited.into_iter().all(is_done) {
            break;
        }
        thread::sleep(Duration::from_millis(5));
    }
    for (index, rank) in ranks.iter_mut().enumerate() {
        let status = rank.kill().and_then(|()| rank.wait()).unwrap();
        println!("rank {index}, {status}:\n{}", fs::read_to_string(folder.join(format!("output-{index}"))).unwrap());
    }
    assert!((0..count).all(is_done), "a rank has failed");
}

fn start(test: &str, index: usize, folder: &Path, platform: Platform) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env(RANK, index.to_string())
        .env(FOLDER, folder);
    command.env(KIND, if platform == Platform::Hip { "rocm" } else { "cuda" });
    if platform != Platform::Real {
        command.env("LD_LIBRARY_PATH", folder).env_remove("CUDA_VISIBLE_DEVICES");
    }
    let output = File::create(folder.join(format!("output-{index}"))).unwrap();
    command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap()
}
