//! Who may join a group, and whom a rank takes for rank 0.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use laneway::Worker;
use laneway_collectives::{ErrorKind, Group, Reduce};
use laneway_sandbox::log::take_warnings;
use laneway_sandbox::{Child, Host, alone, as_root_of_a_namespace};
use laneway_testing::pair::worker;
use tempfile::TempDir;

use crate::rig::*;

const KEY: (&str, &str) = ("shared_key", "the key of this job alone");
const OTHER_KEY: (&str, &str) = ("shared_key", "the key of another job");
const KEY_FILE: &str = ".config/laneway/group.key";
const LOOPBACK: &str = "127.0.0.1:7000";
const NEAR: &str = "192.0.2.1:7000";
const NOBODY: u32 = 65534;

/// A process that joins. It is on the host that the test has entered last.
#[derive(Clone, Copy)]
struct Rank<'a> {
    address: &'a str,
    size: usize,
    home: Option<&'a Path>,
    user: Option<u32>,
    changes: Changes<'a>,
}

const PLAIN: Rank = Rank { address: LOOPBACK, size: 2, home: None, user: None, changes: &[] };

impl Rank<'_> {
    /// The child says that it has joined, or why not, and what it has warned of.
    fn start(self, rank: usize) -> Child {
        Child::fork(|line| {
            // SAFETY: a forked child has one thread, and the credentials are its own.
            unsafe {
                libc::clearenv();
                self.home.inspect(|home| std::env::set_var("HOME", home));
                self.user.inspect(|&user| assert_eq!(libc::setuid(user), 0));
            }
            let worker = worker(&[&[("devices", "lo,eth0")], self.changes].concat());
            take_warnings();
            let outcome = Group::join(&worker, self.address, rank, self.size).map(|group| {
                assert_eq!(group.allreduce(Reduce::Sum, vec![1]).wait().unwrap(), [self.size]);
            });
            let outcome = outcome.map_or_else(|error| format!("{:?}: {error}", error.kind()), |()| "joined".into());
            line.say(format!("{outcome} {:?}", take_warnings()).as_bytes());
        })
    }
}

#[track_caller]
fn assert_says(mut child: Child, words: &[&str]) {
    let said = String::from_utf8(child.line.hear()).unwrap();
    assert!(said.starts_with(words[0]) && words.iter().all(|words| said.contains(words)), "{said}");
    child.join();
}

fn home() -> TempDir {
    tempfile::tempdir().unwrap()
}

/// Runs a test with two hosts, the first of which has the address [`NEAR`].
fn between_hosts(test: impl FnOnce(&Host, &Host)) {
    as_root_of_a_namespace(|| {
        let (near, far) = Host::pair("192.0.2.1/24", "192.0.2.2/24");
        test(&near, &far);
    });
}

fn start_on(host: &Host, rank: usize, how: Rank) -> Child {
    host.enter();
    Rank { address: NEAR, ..how }.start(rank)
}

#[test]
fn one_host_needs_no_home_and_makes_no_key() {
    between_hosts(|near, _| {
        let unused = home();
        for home in [None, Some(Path::new("/proc/nowhere")), Some(unused.path())] {
            let ranks = [0, 1].map(|rank| start_on(near, rank, Rank { home, ..PLAIN }));
            ranks.into_iter().for_each(|rank| assert_says(rank, &["joined []"]));
        }
        assert_eq!(fs::read_dir(&unused).unwrap().count(), 0);
    });
}

#[test]
fn hosts_that_share_a_home_or_a_setting_form_a_group() {
    between_hosts(|near, far| {
        let shared = home();
        for how in [Rank { home: Some(shared.path()), size: 6, ..PLAIN }, Rank { changes: &[KEY], size: 3, ..PLAIN }] {
            let ranks = (0..how.size).map(|rank| start_on(if rank < 2 { near } else { far }, rank, how));
            ranks.collect::<Vec<_>>().into_iter().for_each(|rank| assert_says(rank, &["joined"]));
        }
        assert_eq!(shared.path().join(KEY_FILE).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    });
}

#[test]
fn a_host_without_the_key_takes_no_rank_and_both_sides_give_the_remedy() {
    between_hosts(|near, far| {
        let (ours, theirs) = (home(), home());
        let job = Rank { home: Some(ours.path()), ..PLAIN };
        let first = start_on(near, 0, job);
        // Were it let in, its size or its impatience would end the job.
        let stranger = Rank { home: Some(theirs.path()), size: 3, ..PLAIN };
        assert_says(start_on(far, 1, stranger), &["Invalid", "another key", "`shared_key`", "group.key"]);
        assert_says(start_on(far, 1, PLAIN), &["Invalid", "set HOME", "`shared_key`"]);
        assert_says(start_on(far, 1, Rank { changes: &[KEY], ..job }), &["Invalid", "`shared_key`"]);
        assert_says(start_on(far, 1, job), &["joined"]);
        assert_says(first, &["joined", "192.0.2.2", "refused", "`shared_key`", "group.key"]);

        let job = Rank { changes: &[KEY], ..job };
        let first = start_on(near, 0, job);
        for changes in [&[][..], &[OTHER_KEY]] {
            assert_says(start_on(far, 1, Rank { changes, ..job }), &["Invalid", "same setting `shared_key`"]);
        }
        assert_says(start_on(far, 1, job), &["joined"]);
        assert_says(first, &["joined"]);
    });
}

#[test]
fn a_key_that_others_can_read_is_used_by_neither_side() {
    between_hosts(|near, far| {
        let [private, open] = [0o600, 0o644].map(|mode| {
            let (home, key) = (home(), Path::new(KEY_FILE));
            fs::create_dir_all(home.path().join(key.parent().unwrap())).unwrap();
            fs::write(home.path().join(key), KEY.1).unwrap();
            fs::set_permissions(home.path().join(key), PermissionsExt::from_mode(mode)).unwrap();
            home
        });
        let [private, open] = [&private, &open].map(|home| Rank { home: Some(home.path()), size: 3, ..PLAIN });
        let first = start_on(near, 0, open);
        assert_says(start_on(far, 1, open), &["Invalid", "chmod 600"]);
        assert_says(start_on(far, 1, private), &["Invalid", "at rank 0", "chmod 600"]);
        // The ranks that do come hear why the others have not.
        let impatient = Rank { changes: &[("join_timeout", "2s")], ..open };
        for rank in [start_on(near, 2, impatient), first] {
            assert_says(rank, &["Absent: rank 1 of 3 did not join", "was refused", "chmod 600"]);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_is_admitted_only_with_the_shared_key() {
    alone(|| {
        let _host = Host::make();
        let other = Rank { user: Some(NOBODY), ..PLAIN };
        for (job, stranger) in [(PLAIN, other), (other, PLAIN)] {
            let first = job.start(0);
            assert_says(stranger.start(1), &["Invalid", "another user", "`shared_key`"]);
            assert_says(job.start(1), &["joined"]);
            assert_says(first, &["joined", "another user", "`shared_key`"]);
        }
        let ranks = [Rank { changes: &[KEY], ..PLAIN }.start(0), Rank { changes: &[KEY], ..other }.start(1)];
        ranks.into_iter().for_each(|rank| assert_says(rank, &["joined"]));
    });
}

/// Passes connections on to `target`, and keeps all that goes either way. Returns its own address.
fn relay(target: String, record: &Arc<Mutex<Vec<u8>>>) -> String {
    let (door, record) = (TcpListener::bind("127.0.0.1:0").unwrap(), record.clone());
    let address = door.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for caller in door.incoming().map(Result::unwrap) {
            let ends = [caller, TcpStream::connect(&target).unwrap()].map(Arc::new);
            for [from, to] in [ends.clone(), [ends[1].clone(), ends[0].clone()]] {
                let (record, mut bytes) = (record.clone(), vec![0; 1 << 16]);
                std::thread::spawn(move || {
                    while let Ok(count @ 1..) = (&*from).read(&mut bytes) {
                        record.lock().unwrap().extend(&bytes[..count]);
                        let _ = (&*to).write_all(&bytes[..count]);
                    }
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    address
}

/// No eight of the random bytes in the worker's address are in the record.
#[track_caller]
fn assert_unseen(of: &Worker, record: &Mutex<Vec<u8>>) {
    let has = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|it| it == part);
    let (own, another) = (of.address().to_bytes(), worker(&[]).address().to_bytes());
    let random: Vec<_> = own.windows(8).filter(|part| !part.windows(3).any(|it| has(&another, it))).collect();
    let record = record.lock().unwrap();
    assert!(!random.is_empty() && !record.is_empty());
    assert!(!random.iter().any(|part| has(&record, part)), "a worker's address has been given away");
}

#[test]
fn a_rank_believes_no_impostor_and_gives_it_no_address() {
    // It accepts; claims to have delivered; and asks for a proof, and then gives a forgery.
    let forgery = [&b"LWg\x02\x03"[..], &[0; 12], &[40], &[0; 40]].concat();
    for answers in [vec![None], vec![Some(b"LWg\x02\x00".to_vec())], vec![Some(b"LWg\x02\x01".to_vec()), Some(forgery)]]
    {
        let (address, record) = (OnceLock::new(), Arc::default());
        let is_over = OnceLock::new();
        threads(2, move |role| {
            let worker = worker(&[KEY, ("join_timeout", "10s")]);
            if role == 1 {
                let error = Group::join(&worker, &relay(shared(&address)(""), &record), 1, 2).unwrap_err();
                is_over.set(()).unwrap();
                assert_unseen(&worker, &record);
                let is_named = error.to_string().contains("is not this job's rank 0");
                return assert!(error.kind() == ErrorKind::Invalid && is_named, "{error}");
            }
            let listener = worker.listen("127.0.0.1:0").unwrap();
            address.set(listener.address().to_string()).unwrap();
            for answer in &answers {
                match (listener.wait().unwrap(), answer) {
                    (incoming, Some(answer)) => incoming.reject(answer).unwrap(),
                    (incoming, None) => drop(incoming.accept(&[]).unwrap()),
                }
            }
            poll_until(&worker, || is_over.get().is_some());
        });
    }
}

#[test]
fn whoever_passes_a_ranks_dial_on_learns_neither_address() {
    let (address, record) = (OnceLock::new(), Arc::default());
    threads(2, move |rank| {
        let worker = worker(&[KEY]);
        let share = |own: &str| if rank == 0 { shared(&address)(own) } else { relay(shared(&address)(own), &record) };
        meet(&worker, rank, 2, share).unwrap().barrier().wait().unwrap();
        assert_unseen(&worker, &record);
    });
}

#[test]
fn callers_that_stay_silent_or_never_finish_hold_up_no_rank() {
    let address = OnceLock::<String>::new();
    threads(2, move |rank| {
        let (stranger, worker, mut silent) = (worker(&[]), worker(&[]), Vec::new());
        for _ in 0..50 * rank {
            silent.push(TcpStream::connect(address.wait()).unwrap());
            // A request for no job in particular, with a nonce and no proof. The answer is never read.
            stranger.dial(address.wait(), &[&b"LWg\x02"[..], &[0; 34]].concat()).unwrap();
            stranger.progress();
        }
        meet(&worker, rank, 2, shared(&address)).unwrap().barrier().wait().unwrap();
    });
}
