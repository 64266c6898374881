//! Peers on one host that may not read each other's memory.

use laneway::{Address, Class};
use laneway_testing::pair::{pattern, step_until, worker};
use laneway_testing::sandbox::{Child, Line, alone, become_root_of_a_namespace};

use crate::rig::*;

const LENGTH: usize = 32 * MIB;

fn set_dumpable(is_dumpable: bool) {
    // SAFETY: this only sets a flag of the process.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, libc::c_ulong::from(is_dumpable)) }, 0);
}

/// Root may read any process.
fn become_an_ordinary_user() {
    const NOBODY: u32 = 65534;
    // SAFETY: these only change the credentials of the test's own process.
    assert!(unsafe { libc::geteuid() != 0 || (libc::setgid(NOBODY) == 0 && libc::setuid(NOBODY) == 0) });
    set_dumpable(true);
}

#[test]
fn a_sender_that_turns_undumpable_in_mid_message_falls_to_two_copies_and_each_side_warns_once() {
    alone(|| {
        become_an_ordinary_user();
        take_warnings();
        let ours = worker(&[]);
        let (mut sender, endpoint) = connected_peer(&ours, &[], |worker, endpoint, line| {
            let send = endpoint.send(1, pattern(1, LENGTH));
            line.hear();
            set_dumpable(false);
            line.say(b"undumpable");
            end(send).unwrap();
            (2..10).for_each(|tag| send_pattern(endpoint, tag, 4 * MIB));
            echo(worker);
            line.say(take_warnings().join("\n").as_bytes());
            line.say(format!("{:?}", endpoint.explain(Class::HOST, Class::HOST).unwrap().rejected).as_bytes());
            line.say(endpoint.route(LENGTH as u64).unwrap().as_bytes());
        });
        assert_says(endpoint.route(LENGTH as u64).unwrap(), &["mm/memory offer"]);
        let buffer = open_buffer(&ours, vec![0; LENGTH]);
        let receive = endpoint.receive(1, buffer.slice(0..LENGTH).unwrap());
        step_until(&[&ours], || is_written(&buffer, 0));
        assert!(!receive.is_done());
        sender.line.say(b"now");
        sender.line.hear();

        end(receive).unwrap();
        assert!(contents(&buffer) == pattern(1, LENGTH));
        (2..10).for_each(|tag| _ = receive_pattern(&ours, tag, 4 * MIB));
        try_out(&ours, endpoint);
        let [logged, rejected, route] = [(); 3].map(|()| String::from_utf8(sender.line.hear()).unwrap());
        for log in [take_warnings().join("\n"), logged] {
            assert_eq!(log.lines().count(), 1, "{log}");
            assert_says(log, &["mm/memory offer", "dumpable"]);
        }
        assert_says(rejected, &["mm/memory offer", "dumpable"]);
        assert_says(route, &["mm/memory frames"]);
        sender.join();
    });
}

#[test]
fn a_receiver_that_turns_undumpable_still_gets_everything() {
    alone(|| {
        become_an_ordinary_user();
        take_warnings();
        let ours = worker(&[]);
        let (receiver, endpoint) = connected_peer(&ours, &[], |worker, _, _| {
            receive_pattern(worker, 1, LENGTH);
            set_dumpable(false);
            (2..10).for_each(|tag| _ = receive_pattern(worker, tag, 4 * MIB));
            assert!(take_warnings().len() <= 1);
        });
        send_pattern(endpoint, 1, LENGTH);
        (2..10).for_each(|tag| send_pattern(endpoint, tag, 4 * MIB));
        assert!(take_warnings().len() <= 1);
        receiver.join();
    });
}

#[test]
#[ignore = "needs namespaces"]
fn peers_in_user_namespaces_of_their_own_share_memory() {
    alone(|| {
        for also in [0, libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWNS] {
            // A new pid namespace holds only the children of the process that made it.
            let confined = |body: &dyn Fn(&mut Line)| {
                Child::fork(|line| {
                    become_root_of_a_namespace(also);
                    Child::fork(|_| body(line)).join();
                })
            };
            let mut server = confined(&|line| {
                let worker = worker(&[]);
                line.say(&worker.address().to_bytes());
                echo(&worker);
                serve_and_hear(&worker, line);
            });
            let address = Address::from_bytes(&server.line.hear()).unwrap();
            let client = confined(&|_| {
                let worker = worker(&[]);
                let endpoint = worker.connect(&address).unwrap();
                try_out(&worker, endpoint);
                let lanes = endpoint.counters().unwrap().lanes;
                assert!(matches!(&lanes[..], [only] if only.lane == "mm/memory"), "{lanes:?}");
            });
            client.join();
            server.line.say(b"exit");
            server.join();
        }
    });
}
