//! The one thread of a process, which serves the ports whose workers do not poll.
//!
//! An adapter neither acknowledges datagrams nor sends them again. Without this thread, a lost frame would wait for its
//! sender's next poll, and a peer that computes would look dead.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use laneway_local::Doorbell;
use laneway_plugin_api::system::with_signals_blocked;
use laneway_plugin_api::{Code, Result};

/// How long the thread leaves a port alone after it has seen its worker at work.
const GRACE: Duration = Duration::from_millis(20);

/// A port, as the thread sees it.
pub(super) trait Served: Send + Sync {
    /// Does what is due, and says what to wait for; or answers `None` if the worker is at work on the port itself.
    /// The port rings `doorbell` if its deadline comes forward.
    fn serve(&self, doorbell: &Arc<Doorbell>) -> Option<Wait>;
}

pub(super) struct Wait {
    pub descriptor: Option<RawFd>,
    pub deadline: Option<Instant>,
}

#[derive(Default)]
struct Roster {
    /// Each with the time until which it is left alone.
    ports: Vec<(Arc<dyn Served>, Instant)>,
    /// The thread's, while it runs.
    doorbell: Option<Arc<Doorbell>>,
}

/// This process's roster. A forked child makes its own, since its parent's may be locked for ever.
fn roster() -> MutexGuard<'static, Roster> {
    static CURRENT: AtomicPtr<(u32, Mutex<Roster>)> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        let (seen, process) = (CURRENT.load(SeqCst), std::process::id());
        // SAFETY: the pointer is null or from a box that is never freed.
        match unsafe { seen.as_ref() } {
            Some((owner, roster)) if *owner == process => return roster.lock().unwrap_or_else(PoisonError::into_inner),
            _ => _ = CURRENT.compare_exchange(seen, Box::leak(Box::new((process, Mutex::default()))), SeqCst, SeqCst),
        }
    }
}

/// Has a port served, and starts the thread unless it runs. A peer may connect before the port's worker has ever polled.
pub(super) fn enrol(port: Arc<dyn Served>) -> Result<()> {
    let mut roster = roster();
    match &roster.doorbell {
        Some(doorbell) => doorbell.ring(),
        None => roster.doorbell = Some(start()?),
    }
    roster.ports.push((port, Instant::now()));
    Ok(())
}

/// After this the thread does not touch the port. It ends with the last one.
pub(super) fn withdraw(port: &dyn Served) {
    let mut roster = roster();
    roster.ports.retain(|(other, _)| !std::ptr::addr_eq(Arc::as_ptr(other), port));
    roster.doorbell.iter().for_each(|doorbell| doorbell.ring());
}

/// Starts the thread, and gives its doorbell.
fn start() -> Result<Arc<Doorbell>> {
    let doorbell = Arc::new(Doorbell::new()?);
    let (its_own, builder) = (doorbell.clone(), std::thread::Builder::new().name("laneway-ud".into()));
    with_signals_blocked(|| builder.spawn(move || while serve_and_sleep(&its_own) {}))
        .map_err(|cause| Code::Exhausted.while_doing("start the thread that resends datagrams", cause))?;
    Ok(doorbell)
}

/// One round of the thread. False means that no port is left.
fn serve_and_sleep(doorbell: &Arc<Doorbell>) -> bool {
    doorbell.silence();
    let mut roster = roster();
    if roster.ports.is_empty() {
        roster.doorbell = None;
        return false;
    }
    let (mut descriptors, mut deadlines, now) = (vec![doorbell.as_fd().as_raw_fd()], Vec::new(), Instant::now());
    for (port, left_until) in &mut roster.ports {
        if *left_until <= now {
            if let Some(wait) = port.serve(doorbell) {
                descriptors.extend(wait.descriptor);
                deadlines.extend(wait.deadline);
                continue;
            }
            *left_until = now + GRACE;
        }
        deadlines.push(*left_until);
    }
    drop(roster);
    sleep(&descriptors, deadlines.into_iter().min());
    true
}

/// A port that closes its descriptor meanwhile has rung the doorbell, so the stale number is not waited on.
fn sleep(descriptors: &[RawFd], deadline: Option<Instant>) {
    let mut entries: Vec<_> =
        descriptors.iter().map(|&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    let milliseconds = |until: Instant| until.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
    let timeout = deadline.map_or(-1, |until| milliseconds(until).try_into().unwrap_or(i32::MAX));
    // SAFETY: the list has that many entries, and waiting on a descriptor does nothing to it.
    if unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, timeout) } < 0 {
        std::thread::sleep(GRACE);
    }
}
