//! Starting libfabric, and keeping it from the program's GPUs, signals and forks.

use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, mem, ptr};

use laneway_cuda::Cuda;
use laneway_gpu::Driver;
use laneway_plugin_api::Class;
use laneway_rocm::Rocm;

use crate::sys::*;

/// Each vendor of GPUs, with libfabric's name and number for it.
pub fn vendors() -> [(Driver, &'static str, i32); 2] {
    [(Driver::of::<Cuda>(), "cuda", FI_HMEM_CUDA), (Driver::of::<Rocm>(), "rocr", FI_HMEM_ROCR)]
}

pub struct Started {
    pub library: &'static Library,
    /// The kinds of device memory whose runtimes it has started, with their numbers.
    pub gpus: Vec<(Class, i32)>,
}

/// Loads the library, and has it read its variables, which it does once.
pub fn start() -> Result<&'static Started, &'static str> {
    static STARTED: OnceLock<Result<Started, &str>> = OnceLock::new();
    let start = || {
        // It would start the runtime of every vendor that it was built for, and efa would take a context on a GPU.
        let in_use = vendors().into_iter().filter(|(driver, ..)| driver.current_gpu().is_some());
        let in_use = in_use.fold("system".to_owned(), |list, (_, name, _)| list + ";" + name);
        let runtimes = env::var("FI_HMEM").unwrap_or(in_use).to_ascii_lowercase();
        // Where the kernel copies no pinned page for a child, efa aborts at a fork unless it is told to protect them.
        // It also aborts if it is told so and to use huge pages.
        let forks = env::var_os("FI_EFA_USE_HUGE_PAGE").is_none().then_some(("FI_EFA_FORK_SAFE", "1"));
        let library = Library::get()?;
        with_defaults([("FI_HMEM", &*runtimes)].into_iter().chain(forks), || {
            let mut providers = ptr::null_mut();
            // SAFETY: with this flag it reads no other argument, and gives a list or null.
            unsafe {
                (library.fi_getinfo)(
                    library.version(),
                    ptr::null(),
                    ptr::null(),
                    FI_PROV_ATTR_ONLY,
                    ptr::null(),
                    &mut providers,
                );
                (library.fi_freeinfo)(providers);
            }
        });
        let started = vendors().into_iter().filter(|(_, name, _)| runtimes.is_empty() || runtimes.contains(name));
        Ok(Started { library, gpus: started.map(|(driver, _, number)| (driver.memory(), number)).collect() })
    };
    STARTED.get_or_init(|| keeping_signals(start)).as_ref().map_err(|why| *why)
}

/// Does `work` with values for those of these variables that have none.
///
/// `setenv` may free the list that another thread is reading, so they go at the end of a copy that is never freed.
fn with_defaults<'a>(variables: impl Iterator<Item = (&'a str, &'a str)>, work: impl FnOnce()) {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    let unset: Vec<_> = variables.filter(|(name, _)| env::var_os(name).is_none()).collect();
    let added = unset.iter().flat_map(|(name, value)| CString::new(format!("{name}={value}"))).map(CString::into_raw);
    // SAFETY: the list is null or ends in null. The new one is whole before it is published, and both stay valid.
    unsafe {
        let old = environ;
        let entries = (0..).map_while(|at| (!old.is_null()).then(|| *old.add(at)).filter(|entry| !entry.is_null()));
        let new = entries.chain(added).chain([ptr::null_mut()]).collect::<Vec<_>>().leak();
        AtomicPtr::from_ptr(&raw mut environ).store(new.as_mut_ptr(), Ordering::Release);
    }
    work();
    // SAFETY: this frees nothing, and moves none of the program's entries.
    unset.iter().for_each(|(name, _)| unsafe { env::remove_var(name) });
}

/// Undoes what `work` does to the signals that PSM catches as it loads, and efa and opx as they open. They exit on them.
pub fn keeping_signals<T>(work: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, SIGUSR2};
    /// Or one thread would save what another is about to undo.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: zeros are a valid action, and the call only fills it.
    let actions = [SIGINT, SIGILL, SIGABRT, SIGBUS, SIGSEGV, SIGTERM, SIGUSR2].map(|signal| unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        (signal, action)
    });
    let outcome = work();
    // SAFETY: each signal only gets back the action that it had a moment ago.
    actions.iter().for_each(|(signal, action)| _ = unsafe { libc::sigaction(*signal, action, ptr::null_mut()) });
    outcome
}
