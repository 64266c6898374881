//! Groups.

use std::ffi::c_char;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use laneway::Result;
use laneway_collectives::Member;

use crate::arguments::{Bytes, array, bytes, output, text};
use crate::endpoint::Endpoint;
use crate::listener::Listener;
use crate::status::{ERROR_TIMED_OUT, OK, Status, last_text, record_as, status_of};
use crate::worker::Worker;

/// Names, on one of them, workers that run collectives together. Each has a rank, counted from 0.
///
/// The first failure ends the group on every rank: each collective under way, and each later one, gets that error. Its
/// text names the ranks and the cause. The worker and other groups go on.
pub type Group = u64;

pub(crate) type Inner = laneway_collectives::Group<'static>;

/// A share of a group, which keeps it even if a callback closes it.
#[inline]
pub(crate) fn share(worker: &Worker, group: Group) -> Result<Rc<Inner>> {
    worker.groups.with(group, "group", |group| group.clone())
}

/// Ends a group whose rank has just been refused a collective, since the other ranks would wait for that for ever.
///
/// # Safety
/// As for [`Worker::call`].
#[cold]
pub(crate) unsafe fn abort_after_refusal(worker: *mut Worker, group: Group) {
    let abort = |worker: &Worker| {
        if let Ok(group) = share(worker, group) {
            group.abort(format_args!("it made a wrong call: {}", last_text()));
        }
        Ok(OK)
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, abort) };
}

/// Runs the body of a function that forms a group.
///
/// # Safety
/// The pointers must be valid or null.
unsafe fn form(
    worker: *mut Worker,
    (group, name): (*mut Group, &str),
    make: impl FnOnce(&Worker) -> Result<laneway_collectives::Result<Inner>>,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let group = output(group, name)?;
            Ok(status_of(make(worker)?.map(|made| group.write(worker.groups.insert(Rc::new(made))))))
        })
    }
}

/// Joins the `size` ranks that meet at "host:port", where rank 0 listens. They may start in any order.
///
/// It makes progress until all have come. After the setting `join_timeout` it answers [`ERROR_TIMED_OUT`], and names
/// those that have not. Only the same user on one host is admitted, and those who hold the job's key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_join(
    worker: *mut Worker,
    address: *const c_char,
    rank: usize,
    size: usize,
    group: *mut Group,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        form(worker, (group, "group"), |worker| Ok(Inner::join(worker.inner(), text(address, "address")?, rank, size)))
    }
}

/// Like [`laneway_group_join`] for rank 0, with a listener whose port the system may have picked. The other ranks join
/// at its address. The listener ends, even if the group does not form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_host(
    worker: *mut Worker,
    listener: Listener,
    size: usize,
    group: *mut Group,
) -> Status {
    let host =
        |worker: &Worker| Ok(Inner::host(worker.inner(), worker.listeners.remove(listener, "listener")?.0, size));
    // SAFETY: the caller vouches for its pointers.
    unsafe { form(worker, (group, "group"), host) }
}

/// Like [`laneway_group_join`], for the processes that torchrun, mpiexec or srun started with this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_from_env(worker: *mut Worker, group: *mut Group) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { form(worker, (group, "group"), |worker| Ok(Inner::from_env(worker.inner()))) }
}

/// What the other ranks need for [`laneway_group_among`], valid until the next call on the worker. Its length differs
/// between workers, and it may be padded at its end. Whoever has it can send to the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_worker_member(worker: *mut Worker, member: *mut Bytes) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            output(member, "member")?.write(worker.lend(Member::of(worker.inner()).to_bytes()));
            Ok(OK)
        })
    }
}

/// Makes a group of `count` members, which the caller has exchanged in its own way. This worker is the one at `rank`.
///
/// All ranks must pass the same members and the same `id`, which no other group of theirs may ever have had. It sends
/// nothing and waits for nobody. The group goes by messages until [`laneway_group_tune`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_among(
    worker: *mut Worker,
    id: u64,
    rank: usize,
    members: *const Bytes,
    count: usize,
    group: *mut Group,
) -> Status {
    // SAFETY: the caller vouches for its pointers, and for those of the members.
    unsafe {
        form(worker, (group, "group"), |worker| {
            let read = |(at, member): (usize, &Bytes)| {
                Member::from_bytes(bytes(member.data, member.length, "members[i].data")?)
                    .map_err(|cause| laneway::Error::Malformed(format!("`members[{at}]`: {cause}").into()))
            };
            let members = array(members, count, "members")?.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
            Ok(Inner::among(worker.inner(), id, rank, &members.iter().collect::<Vec<_>>()))
        })
    }
}

/// Has the ranks agree on the costs of their lanes, and on one host set up shared memory. Only a group from
/// [`laneway_group_among`] needs it.
///
/// It is a collective, and no other may be started until it returns. It makes progress until all ranks have called it,
/// or for the setting `join_timeout`, after which the group fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_tune(worker: *mut Worker, group: Group) -> Status {
    let tune = |worker: &Worker| {
        let group = share(worker, group)?;
        let (start, limit) = (Instant::now(), worker.inner().context().settings().join_timeout());
        let mut tuning = pin!(group.tune());
        loop {
            if let Poll::Ready(tuned) = tuning.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                return Ok(status_of(tuned));
            }
            let Some(left) = limit.checked_sub(start.elapsed()) else { break };
            worker.inner().wait(Some(left));
        }
        let reason = format!("not all ranks tuned the group within {limit:?}; `join_timeout` sets the wait");
        group.abort(&reason);
        Ok(record_as(ERROR_TIMED_OUT, reason))
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, tune) }
}

/// Makes a new group of the ranks that pass the same `color`, numbered by `key` and then by their rank in `group`.
///
/// It is a collective, and makes progress until all ranks have called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_split(
    worker: *mut Worker,
    group: Group,
    color: u64,
    key: i64,
    part: *mut Group,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        let status = form(worker, (part, "part"), |worker| Ok(share(worker, group)?.split(color, key)));
        if part.is_null() {
            abort_after_refusal(worker, group);
        }
        status
    }
}

/// Runs the body of a function that tells one thing about a group.
///
/// # Safety
/// The pointers must be valid or null.
unsafe fn tell<T>(
    worker: *mut Worker,
    group: Group,
    (answer, name): (*mut T, &str),
    ask: impl FnOnce(&Worker, &Inner) -> laneway_collectives::Result<T>,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (answer, group) = (output(answer, name)?, share(worker, group)?);
            Ok(status_of(ask(worker, &group).map(|it| answer.write(it))))
        })
    }
}

/// This worker's rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_rank(worker: *mut Worker, group: Group, rank: *mut usize) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, group, (rank, "rank"), |_, group| Ok(group.rank())) }
}

/// How many ranks there are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_size(worker: *mut Worker, group: Group, size: *mut usize) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, group, (size, "size"), |_, group| Ok(group.size())) }
}

/// The endpoint to a rank, which is made on first use. Use it for anything, but leave it open: the group shares it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_endpoint(
    worker: *mut Worker,
    group: Group,
    rank: usize,
    endpoint: *mut Endpoint,
) -> Status {
    let ask = |worker: &Worker, group: &Inner| Ok(Endpoint::of(worker, group.endpoint(rank)?.id()));
    // SAFETY: the caller vouches for its pointers.
    unsafe { tell(worker, group, (endpoint, "endpoint"), ask) }
}

/// Fails a group on every rank with [`ERROR_FAILED`], whose text names this rank and gives `reason`. It must still be
/// closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_abort(worker: *mut Worker, group: Group, reason: *const c_char) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            share(worker, group)?.abort(text(reason, "reason")?);
            Ok(OK)
        })
    }
}

/// Leaves a group. It does not block, and closes no endpoint. Collectives under way go on, and end as usual.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_group_close(worker: *mut Worker, group: Group) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| worker.groups.remove(group, "group").map(|_| OK)) }
}
