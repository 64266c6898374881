//! Puts and gets on the granted memory of another process.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use laneway_conformance::{CASES, Subject, Verdict};
use laneway_plugin_api::abi::{self, Array, Handle, Status, Table};
use laneway_plugin_api::host::{Domain, Port};
use laneway_plugin_api::{Class, Code, Key, Piece, Pointer, Posted, Registration, Span, Token};
use laneway_sandbox::{Child, Line, alone, become_root_of_a_namespace, forbid};

use crate::rig::{PATIENCE, domain, fork, isolated, pattern, span};

const LENGTH: usize = 1 << 16;

fn grant(domain: &Domain, memory: Span) -> Registration {
    let access = Registration::READ | Registration::WRITE;
    // SAFETY: the tests grant only memory that outlasts the grant, or its process.
    unsafe { domain.grant(memory, &Pointer::of(Class::HOST, memory), access) }.unwrap()
}

fn key(line: &mut Line) -> Key {
    Key::new(&line.hear()).unwrap()
}

/// What granted memory holds now.
fn read(memory: Span) -> Vec<u8> {
    // SAFETY: the tests pass only memory that is live, and that no peer should be writing.
    unsafe { std::slice::from_raw_parts(memory.address, memory.length) }.to_vec()
}

/// An owner that grants its copy of this memory, and then only tells what that holds whenever it is asked.
fn serve(memory: Span, line: &mut Line) {
    let domain = domain();
    line.say(grant(&domain, memory).key.as_bytes());
    while line.hear().is_empty() {
        line.say(&read(memory));
    }
}

fn contents(line: &mut Line) -> Vec<u8> {
    line.say(&[]);
    line.hear()
}

struct Initiator {
    domain: Arc<Domain>,
    port: Port,
}

impl Initiator {
    fn new() -> Initiator {
        let domain = domain();
        Initiator { port: domain.open_port().unwrap(), domain }
    }

    fn attach(&self, key: &Key) -> Result<u64, Code> {
        self.domain.attach(key).map_err(|error| error.code())
    }

    /// Shares `local` out evenly among the attachments, from the start of each.
    fn access(&mut self, attachments: &[u64], local: &mut [u8], is_put: bool) -> Result<(), Code> {
        let length = local.len() / attachments.len();
        let piece = |(part, &registration): (&mut [u8], _)| {
            let (source, destination) = (part.as_mut_ptr() as u64, 0);
            let (source, destination) = if is_put { (source, destination) } else { (destination, source) };
            Piece { source, destination, length: length as u64, registration }
        };
        let pieces: Vec<_> = local.chunks_mut(length).zip(attachments).map(piece).collect();
        // SAFETY: the attachments are this domain's, and mm is done with the memory when it returns.
        let posted = unsafe { self.port.access(&pieces, &Class::HOST, is_put, 1) };
        posted.map(|posted| assert_eq!(posted, Posted::Done)).map_err(|error| error.code())
    }
}

#[test]
fn one_list_reaches_several_owners_that_are_stopped() {
    let mut owners = [1, 2].map(|seed| fork(|line| serve(span(&mut pattern(seed, LENGTH)), line)));
    let mut near = Initiator::new();
    let [first, second] = owners.each_mut().map(|owner| {
        let key = key(&mut owner.line);
        owner.stop();
        near.attach(&key).unwrap()
    });
    let mut local = vec![0; 3 * LENGTH];
    assert_eq!(near.access(&[first, second, first], &mut local, false), Ok(()));
    assert!(local == [1, 2, 1].map(|seed| pattern(seed, LENGTH)).concat());
    let mut local = [3, 4].map(|seed| pattern(seed, LENGTH)).concat();
    assert_eq!(near.access(&[second, first], &mut local, true), Ok(()));
    for (owner, seed) in owners.iter_mut().zip([4, 3]) {
        owner.resume();
        assert!(contents(&mut owner.line) == pattern(seed, LENGTH));
    }
}

#[test]
fn an_owner_that_has_exited_is_unreachable() {
    let mut owner = fork(|line| serve(span(&mut pattern(1, LENGTH)), line));
    let (mut near, key, mut local) = (Initiator::new(), key(&mut owner.line), vec![0; LENGTH]);
    let attachment = near.attach(&key).unwrap();
    drop(owner);
    for is_put in [false, true] {
        assert_eq!(near.access(&[attachment], &mut local, is_put), Err(Code::Unreachable));
    }
    assert!(local == [0; LENGTH]);
    assert_eq!(Initiator::new().attach(&key), Err(Code::Unreachable));
}

/// Runs `body` as the first process of a new pid namespace, which has the same `/proc` as before.
fn in_a_pid_namespace(body: impl FnOnce(&mut Line)) -> Child {
    Child::fork(|line| {
        // SAFETY: a new namespace leaves memory and descriptors as they are.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWPID) }, 0);
        Child::fork(|_| body(line)).join();
    })
}

fn as_root(test: impl FnOnce()) {
    alone(|| {
        isolated(|| {
            become_root_of_a_namespace(0);
            test();
        });
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_process_that_gets_a_dead_owners_pid_is_never_touched() {
    let test = |_: &mut Line| {
        // Both children have this at the same address.
        let mut memory = pattern(1, LENGTH);
        let mut start = || {
            let mut child = Child::fork(|line| {
                line.say(&std::process::id().to_ne_bytes());
                serve(span(&mut memory), line);
            });
            (child.line.hear(), key(&mut child.line), child)
        };
        let ((pid, key, owner), mut near, mut local) = (start(), Initiator::new(), vec![0; LENGTH]);
        let attachment = near.attach(&key).unwrap();
        assert_eq!(near.access(&[attachment], &mut local, true), Ok(()));
        drop(owner);
        // The kernel takes far longer than this to come round to a pid by itself.
        std::thread::sleep(Duration::from_millis(20));
        std::fs::write("/proc/sys/kernel/ns_last_pid", "1").unwrap();
        let (next_pid, _, mut next) = start();
        assert_eq!(next_pid, pid);
        for is_put in [true, false] {
            assert_eq!(near.access(&[attachment], &mut local, is_put), Err(Code::Unreachable));
        }
        assert!(contents(&mut next.line) == pattern(1, LENGTH) && local == [0; LENGTH]);
    };
    as_root(|| in_a_pid_namespace(test).join());
}

/// Both are pid 1, and being forked from one parent they map the table of grants at the same address.
#[test]
#[ignore = "needs namespaces"]
fn a_peer_with_the_owners_pid_in_another_namespace_does_not_take_itself_for_the_owner() {
    as_root(|| {
        let mut memory = pattern(1, LENGTH);
        let mut owner = in_a_pid_namespace(|line| serve(span(&mut memory), line));
        let key = key(&mut owner.line);
        let attach = |_: &mut Line| assert_eq!(domain().attach(&key).map_err(|it| it.code()), Err(Code::Unreachable));
        in_a_pid_namespace(attach).join();
        owner.line.say(b"end");
        owner.join();
    });
}

#[test]
fn a_peer_that_may_not_trace_is_refused_when_it_attaches() {
    let mut owner = fork(|line| serve(span(&mut pattern(1, LENGTH)), line));
    let key = key(&mut owner.line);
    isolated(|| {
        forbid(libc::SYS_process_vm_readv, libc::EPERM);
        assert_eq!(Initiator::new().attach(&key), Err(Code::RefusedClasses));
    });
}

#[test]
fn no_put_lands_once_a_grant_has_ended() {
    const SIZE: usize = 1 << 20;
    let writer = |line: &mut Line| {
        let domain = domain();
        while let key = key(line)
            && !key.as_bytes().is_empty()
        {
            let attachment = domain.attach(&key).unwrap();
            let hammer = |mut first_done: Option<&mut Line>| {
                let mut near = Initiator { port: domain.open_port().unwrap(), domain: domain.clone() };
                let (mut ones, start) = (vec![1; SIZE], Instant::now());
                let code = loop {
                    assert!(start.elapsed() < PATIENCE, "the grant is never revoked");
                    match near.access(&[attachment], &mut ones, true) {
                        Ok(()) => first_done.take().into_iter().for_each(|line| line.say(&[])),
                        Err(code) => break code,
                    }
                };
                assert_eq!(code, Code::Denied);
            };
            std::thread::scope(|scope| {
                scope.spawn(|| hammer(None));
                hammer(Some(line));
            });
            // SAFETY: both threads are done with it.
            unsafe { domain.detach(attachment) };
            line.say(&[]);
        }
    };
    alone(|| {
        let (mut writers, domain, mut bytes) = ([(); 2].map(|()| fork(writer)), domain(), vec![0; SIZE]);
        let (memory, start, mut rounds, mut waits) = (span(&mut bytes), Instant::now(), 0, 0);
        // A round in which the owner had to wait is one in which the race was run.
        while rounds < 100 || waits < 20 {
            let made = grant(&domain, memory);
            writers.iter_mut().for_each(|writer| writer.line.say(made.key.as_bytes()));
            writers.iter_mut().for_each(|writer| _ = writer.line.hear());
            let mut has_waited = false;
            // SAFETY: the handle is this domain's, and is not used once the answer is true.
            while !unsafe { domain.revoke(made.handle) } {
                assert!(start.elapsed() < 2 * PATIENCE, "the grant does not end");
                has_waited = true;
                std::thread::yield_now();
            }
            // SAFETY: the memory is live, and no longer granted.
            unsafe { assert_eq!(memory.address.add(SIZE - 1).replace(0), 1) };
            // SAFETY: as above.
            unsafe { memory.address.write_bytes(0, SIZE) };
            writers.iter_mut().for_each(|writer| _ = writer.line.hear());
            assert!(read(memory) == vec![0; SIZE], "a put landed after its grant had ended, in round {rounds}");
            assert!(start.elapsed() < 2 * PATIENCE, "the owner waited in {waits} of {rounds} rounds");
            (rounds, waits) = (rounds + 1, waits + usize::from(has_waited));
        }
        for mut writer in writers {
            writer.line.say(&[]);
            writer.join();
        }
    });
}

fn sound() -> Table {
    // SAFETY: an entry returns a static table.
    unsafe { *laneway_mm::entry() }
}

/// Requires that a conformance case fails with these words once a function of mm is replaced.
macro_rules! assert_noticed {
    ($function:ident, $case:literal, $words:literal) => {{
        extern "C" fn entry() -> *const Table {
            static TABLE: LazyLock<Table> = LazyLock::new(|| Table { $function: Some($function), ..sound() });
            &*TABLE
        }
        // SAFETY: the replacements break the contract, but touch only memory that the case has provided.
        let subject = unsafe { Subject::link(entry, "memory") }.unwrap();
        let verdict = CASES.iter().find(|(name, _)| *name == $case).unwrap().1(&subject);
        assert!(matches!(&verdict, Verdict::Failed(why) if why.contains($words)), "{verdict:?}");
    }};
}

#[test]
fn the_conformance_suite_notices_a_lost_piece_a_wider_grant_and_one_that_never_ends() {
    unsafe extern "C" fn access(
        port: Handle,
        all: Array<Piece>,
        local: *const Class,
        put: u32,
        token: Token,
    ) -> Status {
        // SAFETY: the arguments are the host's own, with a shorter list.
        unsafe { sound().access.unwrap()(port, Array { count: all.count.min(1023), ..all }, local, put, token) }
    }
    unsafe extern "C" fn grant(
        it: Handle,
        run: Span,
        about: *const Pointer,
        may: u32,
        made: *mut Registration,
    ) -> Status {
        // SAFETY: the arguments are the host's own, and the case has more memory behind each grant.
        unsafe { sound().grant.unwrap()(it, Span { length: run.length + 1, ..run }, about, may, made) }
    }
    extern "C" fn revoke(_: Handle, _: u64) -> Status {
        abi::DONE
    }
    assert_noticed!(access, "direct_accesses_keep_their_limits", "in a list of 4096, but after a put");
    assert_noticed!(grant, "a_grant_has_bounds_and_rights", "outside the grant");
    assert_noticed!(revoke, "a_revoked_grant_is_never_touched", "a put on a revoked grant ended with Ok");
}
