//! The handshake by which an owner revokes, between real processes.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use laneway_local::{Grants, NOTE, Pass, Passes, Terms};
use laneway_plugin_api::{Code, Key, Registration};
use laneway_sandbox::{Child, Line, PATIENCE, alone};

const AFTERLIFE: Duration = Duration::from_millis(200);
/// How many contexts can use one table at once.
const PEERS: usize = 959;

fn terms(number: u64) -> Terms {
    Terms { address: number << 12, length: number + 1, access: Registration::READ, note: [!number; NOTE] }
}

fn grant(grants: &Grants) -> Registration {
    grants.grant(terms(1)).unwrap()
}

/// A pass with a number of its own in the table.
fn open(key: &Key) -> Pass {
    Passes::default().open(key).unwrap()
}

fn refusal<T>(result: laneway_plugin_api::Result<T>) -> Option<Code> {
    result.err().map(|error| error.code())
}

/// Tells the parent that this point is reached, and waits for its word.
fn pause(line: &mut Line) {
    line.say(&[]);
    line.hear();
}

/// A child that holds a mark until it is told to end.
fn holder(key: &Key) -> Child {
    let mut child = Child::fork(|line| {
        let _mark = open(key).mark().unwrap();
        pause(line);
    });
    child.line.hear();
    child
}

/// How long it takes until the answer is true.
fn time_to_revoke(grants: &Grants, handle: u64) -> Duration {
    let start = Instant::now();
    while !grants.revoke(handle) {
        assert!(start.elapsed() < PATIENCE / 4, "the grant does not end");
        std::thread::sleep(Duration::from_millis(1));
    }
    start.elapsed()
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_grant_ends_with_the_last_mark_of_the_last_peer() {
    alone(|| {
        // Peers that leave in good order have no afterlife.
        let grants = Grants::new(PATIENCE);
        let [held, other] = [(); 2].map(|()| grant(&grants));
        let mut first = Child::fork(|line| {
            let pass = open(&held.key);
            for mark in [pass.mark().unwrap(), pass.mark().unwrap()] {
                pause(line);
                assert_eq!((pass.is_live(), refusal(pass.mark())), (false, Some(Code::Denied)));
                drop(mark);
            }
            pause(line);
        });
        first.line.hear();
        let mut second = holder(&held.key);
        assert!(!grants.revoke(held.handle) && grants.revoke(other.handle));
        assert_eq!(refusal(Passes::default().open(&held.key)), Some(Code::Denied));
        second.line.say(&[]);
        second.join();
        for _ in 0..2 {
            assert!(!grants.revoke(held.handle));
            first.line.say(&[]);
            first.line.hear();
        }
        assert!(grants.revoke(held.handle));
    });
}

#[test]
fn a_killed_peer_holds_a_grant_for_its_afterlife_and_a_stopped_one_for_good() {
    alone(|| {
        let grants = Grants::new(AFTERLIFE);
        let held = grant(&grants);
        let child = holder(&held.key);
        child.stop();
        assert!(!grants.revoke(held.handle));
        std::thread::sleep(2 * AFTERLIFE);
        assert!(!grants.revoke(held.handle));
        // It stays unreaped.
        let start = Instant::now();
        child.kill();
        time_to_revoke(&grants, held.handle);
        assert!(start.elapsed() >= AFTERLIFE);

        let next = grant(&grants);
        assert!(next.handle == held.handle && grants.revoke(next.handle), "the dead peer's mark was left");
    });
}

#[test]
fn a_dead_peers_number_is_used_again_without_its_marks_or_a_shorter_afterlife() {
    alone(|| {
        let grants = Grants::new(AFTERLIFE);
        let [held, shared, idle] = [(); 3].map(|()| grant(&grants));
        let others: Vec<_> = (1..PEERS).map(|_| open(&idle.key)).collect();
        let mut child = Child::fork(|line| {
            let passes = Passes::default();
            let _marks = [held, shared].map(|it| passes.open(&it.key).unwrap().mark().unwrap());
            pause(line);
        });
        child.line.hear();
        assert_eq!(refusal(Passes::default().open(&idle.key)), Some(Code::Exhausted));
        drop(child);

        let heir = open(&shared.key);
        let mark = heir.mark().unwrap();
        assert!(grants.revoke(idle.handle) && !grants.revoke(shared.handle));
        assert!(time_to_revoke(&grants, held.handle) >= AFTERLIFE);
        assert!(!grants.revoke(shared.handle), "the heir's own mark does not count");
        drop(mark);
        time_to_revoke(&grants, shared.handle);
        assert!(others.iter().all(|pass| !pass.is_live()));
    });
}

#[test]
fn many_grants_take_few_descriptors_and_their_entries_are_used_again() {
    alone(|| {
        let (grants, before) = (Grants::new(Duration::ZERO), descriptors());
        let make = |first: u64| (first..first + 100_000).map(|at| grants.grant(terms(at)).unwrap()).collect::<Vec<_>>();
        let handles = |made: &[Registration]| made.iter().map(|it| it.handle).collect::<HashSet<_>>();
        let old = make(0);
        assert_eq!((descriptors() - before, handles(&old).len()), (6, 100_000));
        assert!(old.iter().all(|it| grants.revoke(it.handle)));
        let new = make(100_000);
        assert!(descriptors() - before == 6 && handles(&new) == handles(&old));
        let peer = Child::fork(|_| {
            let (passes, before) = (Passes::default(), descriptors());
            let opened: Vec<_> = new.iter().map(|it| passes.open(&it.key).unwrap()).collect();
            assert!(opened.iter().zip(100_000..).all(|(pass, at)| *pass.terms() == terms(at)));
            assert!(old.iter().all(|it| refusal(passes.open(&it.key)) == Some(Code::Denied)));
            assert_eq!(descriptors(), before);
        });
        peer.join();
    });
}

#[test]
fn a_forked_child_leaves_its_parents_grants_be_and_makes_its_own() {
    alone(|| {
        let mut grants = Some(Grants::new(Duration::ZERO));
        let parents = grant(grants.as_ref().unwrap());
        let pass = open(&parents.key);
        let mut child = Child::fork(|line| {
            let grants = grants.take().unwrap();
            assert!(grants.revoke(parents.handle));
            line.say(grants.grant(terms(7)).unwrap().key.as_bytes());
            line.hear();
        });
        let childs = open(&Key::new(&child.line.hear()).unwrap());
        assert!(*childs.terms() == terms(7) && childs.is_live());
        assert!(childs.owner().0 != pass.owner().0 && childs.owner().2 != pass.owner().2);
        assert!(!childs.is_orphaned());
        child.line.say(&[]);
        child.join();
        assert_eq!((childs.is_orphaned(), pass.is_orphaned()), (true, false));
        // Dropping ends a process's own grants, and no others.
        assert_eq!((childs.is_live(), pass.is_live()), (false, true));
    });
}

#[test]
fn a_forked_child_leaves_its_parents_marks_be() {
    alone(|| {
        let (grants, passes) = (Grants::new(Duration::ZERO), Passes::default());
        let held = grant(&grants);
        let pass = passes.open(&held.key).unwrap();
        let mut inherited = Some((pass.mark().unwrap(), pass));
        let child = Child::fork(|_| {
            let own = passes.open(&held.key).unwrap();
            let (mark, pass) = inherited.take().unwrap();
            assert_eq!(refusal(pass.mark()), Some(Code::Unreachable));
            drop((mark, pass));
            own.mark().unwrap();
        });
        child.join();
        assert!(!grants.revoke(held.handle));
        drop(inherited);
        assert!(grants.revoke(held.handle));
    });
}

#[test]
fn the_child_of_a_killed_peer_holds_nothing_up() {
    alone(|| {
        let grants = Grants::new(Duration::ZERO);
        let held = grant(&grants);
        let mut peer = Child::fork(|line| {
            let _mark = open(&held.key).mark().unwrap();
            // The grandchild takes over the line, and ends at the test's word or with the test.
            let _grandchild = Child::fork(|_| {
                pause(line);
                line.say(b"alive");
            });
            std::thread::sleep(PATIENCE);
        });
        peer.line.hear();
        assert!(!grants.revoke(held.handle));
        peer.kill();
        time_to_revoke(&grants, held.handle);
        peer.line.say(&[]);
        assert_eq!(peer.line.hear(), b"alive");
    });
}
