//! `top`, `why` and `run --report`, on workers of this process and of others.

mod common;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use common::{COMMAND, Running, eventually, laneway, run};
use laneway::{Access, Endpoint, Selector, Settings, Worker};
use laneway_sandbox::Child;
use serde_json::{Value, json};

/// The command sees every worker of this process, so only one test has any at a time.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn worker(transports: &str) -> Worker {
    let mut settings = Settings::default();
    for (name, value) in [("transports", transports), ("devices", "lo"), ("close_timeout", "1s")] {
        settings.set(name, value).unwrap();
    }
    settings.set("shared_key", "a key for these tests").unwrap();
    laneway::open_with(settings).unwrap().worker().unwrap()
}

fn poll_until(workers: &[&Worker], mut is_over: impl FnMut() -> bool) {
    eventually("the workers", || {
        workers.iter().for_each(|worker| _ = worker.progress());
        is_over().then_some(())
    });
}

fn connect<'w>(from: &'w Worker, to: &Worker) -> Endpoint<'w> {
    let endpoint = from.connect(&to.address()).unwrap();
    let connected = endpoint.connected();
    poll_until(&[from, to], || connected.is_done());
    endpoint
}

/// Runs the command while the workers poll.
fn ask(workers: &[&Worker], arguments: &str) -> common::Ended {
    let mut running = Running::start(&mut laneway(&arguments.replace("PID", &std::process::id().to_string())));
    poll_until(workers, || running.child.try_wait().unwrap().is_some());
    running.finish()
}

/// The `list` of each worker that has answered, as one.
fn listed(why: &Value, list: &str) -> Vec<Value> {
    let workers = why["workers"].as_array().unwrap().iter();
    workers.filter_map(|worker| worker[list]["oldest"].as_array()).flatten().cloned().collect()
}

#[test]
fn a_send_of_one_tag_against_a_receive_of_another_shows_both() {
    let (_alone, [sender, receiver]) = (alone(), ["mm"; 2].map(worker));
    let out = connect(&sender, &receiver);
    let _requests = (out.send(1, "8 bytes!"), receiver.receive(2, vec![0; 64]));
    poll_until(&[&sender, &receiver], || receiver.probe(1).is_some());
    let (text, pid) = (ask(&[&sender, &receiver], "why PID").text(), std::process::id());
    assert!(text.contains("receive of 64 B from anyone, tag 2: no message has matched it"), "{text}");
    assert!(text.contains(&format!("message of 8 B from pid {pid} on ")), "{text}");
    assert!(text.contains(", tag 1: no receive has matched it") && text.lines().count() == 7, "{text}");
}

#[test]
fn each_kind_of_wait_has_its_operation_route_and_stage() {
    let (_alone, [ours, idle, unmet]) = (alone(), ["tcp"; 3].map(worker));
    let (out, back) = (connect(&ours, &idle), connect(&idle, &ours));
    let region = idle.context().register(vec![0; 8], Access::ALL).unwrap();
    let remote = ours.context().open_remote(&region.key()).unwrap();
    back.send_active(9, &[], "active").detach();
    back.write("stream").detach();
    let flushed = back.flush();
    poll_until(&[&ours, &idle], || flushed.is_done());

    let _sends =
        (out.send(3, vec![0; 16 << 20]), out.send_synchronous(4, "x"), out.get(&remote, 0, vec![0; 8]), out.flush());
    let _early = ours.connect(&unmet.address()).unwrap().send(5, "y");
    let _receive = out.receive(Selector::masked(0x60, 0xf0), vec![0; 2]);
    let why = ask(&[&ours], "why PID --json").object();
    let all = [listed(&why, "pending"), listed(&why, "unreceived")].concat();
    for (operation, tag, bytes, route, stage) in [
        ("send", json!("0x3"), 16 << 20, json!("rendezvous tcp/lo"), "no receive has taken it"),
        ("synchronous send", json!("0x4"), 1, json!("eager tcp/lo"), "no receive has matched it"),
        ("get", json!(null), 8, json!("eager tcp/lo"), "may not be polling"),
        ("flush", json!(null), 0, json!(null), "may not be polling"),
        ("send", json!("0x5"), 1, json!(null), "connecting"),
        ("receive", json!("0x60"), 2, json!(null), "no message"),
        ("active message", json!("0x9"), 6, json!(null), "no handler"),
        ("stream's data", json!(null), 6, json!(null), "no read"),
    ] {
        let found = all.iter().find(|it| it["operation"] == operation && it["tag"] == tag);
        let found = found.unwrap_or_else(|| panic!("no {operation} in {why:#}"));
        assert!(found["bytes"] == bytes && found["route"] == route && found["peer"].is_string(), "{found}");
        assert!(found["stage"].as_str().unwrap().contains(stage), "{found}");
    }
    assert_eq!(all.len(), 8, "{why:#}");
    assert!(all.iter().any(|it| it["mask"] == "0xf0"), "{why:#}");
}

#[test]
fn an_age_counts_from_the_post_and_a_long_list_is_cut_to_its_oldest() {
    let (_alone, worker) = (alone(), worker("self"));
    let (posted, _oldest) = (Instant::now(), worker.receive(1 << 20, vec![]));
    worker.progress();
    let polled = Instant::now();
    // The worker computes, and posts the rest just before it polls again.
    std::thread::sleep(Duration::from_millis(1500));
    let (resumed, _rest) = (Instant::now(), (0..5000).map(|tag| worker.receive(tag, vec![])).collect::<Vec<_>>());
    let why = ask(&[&worker], "why PID --json").object();
    let ages: Vec<_> = listed(&why, "pending").iter().map(|it| it["age_seconds"].as_f64().unwrap()).collect();
    assert!(why["workers"][0]["pending"]["count"] == 5001 && ages.len() == 1000, "{ages:?}");
    assert!(
        ((resumed - polled).as_secs_f64()..=posted.elapsed().as_secs_f64() + 0.02).contains(&ages[0]),
        "{}",
        ages[0]
    );
    assert!(ages[1] <= resumed.elapsed().as_secs_f64(), "{}", ages[1]);
    assert!(ask(&[&worker], "why PID").text().contains("and 4981 more"));
}

#[test]
fn a_sleeping_worker_answers_and_one_that_computes_says_for_how_long() {
    let (_alone, [sleeper, computer], is_over) = (alone(), ["mm"; 2].map(worker), AtomicBool::new(false));
    let (handle, made) = (sleeper.handle(), Instant::now());
    std::thread::scope(|scope| {
        let is_over = &is_over;
        scope.spawn(move || {
            let _receive = sleeper.receive(2, vec![0; 1]);
            while !is_over.load(Ordering::SeqCst) && made.elapsed().as_secs() < 60 {
                sleeper.wait(Some(Duration::from_secs(60)));
            }
        });
        std::thread::sleep(Duration::from_millis(100));
        let why = run(&mut laneway(&format!("why {} --json", std::process::id())));
        is_over.store(true, Ordering::SeqCst);
        drop(handle.run(|_| ()));
        let why = why.object();
        assert_eq!(listed(&why, "pending")[0]["tag"], "0x2");
        let silences: Vec<_> =
            why["workers"].as_array().unwrap().iter().filter_map(|it| it["silent_seconds"].as_f64()).collect();
        assert!(
            matches!(silences[..], [seconds] if seconds >= 0.8 && seconds < made.elapsed().as_secs_f64() + 1.0),
            "{why}"
        );
    });
    assert!(run(&mut laneway(&format!("why {}", std::process::id()))).text().contains("has not polled for "));
    drop(computer);
    run(&mut laneway(&format!("why {}", std::process::id()))).assert_fails(1, "has no Laneway worker");
    run(&mut laneway("why 4294967295")).assert_fails(1, "there is no process");
}

#[test]
fn a_forked_child_is_not_taken_for_its_parents_worker() {
    let (_alone, _worker) = (alone(), worker("self"));
    let mut child = Child::fork(|line| {
        line.say(std::process::id().to_string().as_bytes());
        line.hear();
    });
    let pid = String::from_utf8(child.line.hear()).unwrap();
    run(&mut laneway(&format!("why {pid}"))).assert_fails(1, "has no Laneway worker");
}

#[test]
fn top_has_each_peers_lanes_counts_and_what_it_holds() {
    let (_alone, [sender, receiver]) = (alone(), ["mm"; 2].map(worker));
    let out = connect(&sender, &receiver);
    (0..3).for_each(|_| out.send(1, vec![0; 40]).detach());
    let _long = out.send(2, vec![0; 16 << 20]);
    poll_until(&[&sender, &receiver], || receiver.probe(2).is_some());
    let top = ask(&[&sender, &receiver], "top --json --interval 50ms").object();
    let ours = top["processes"].as_array().unwrap().iter().find(|it| it["pid"] == std::process::id()).unwrap();
    let peers: Vec<_> = ours["workers"].as_array().unwrap().iter().map(|worker| &worker["peers"][0]).collect();
    let [from, to] =
        ["sent_messages", "received_messages"].map(|it| peers.iter().find(|peer| peer["counters"][it] == 4).unwrap());
    assert!(from["pending"] == 1 && from["per_second"]["sent_messages"] == 0.0 && from["state"] == "open", "{from}");
    assert_eq!(to["held_bytes"], 4 * 160 + 3 * 40, "{to}");
    assert_eq!(to["counters"]["lanes"], json!([{"lane": "mm/memory", "sent_bytes": 0, "received_bytes": 120}]));

    let (text, pid) = (ask(&[&sender, &receiver], "top --prometheus").text(), std::process::id());
    let is_ours = |line: &&str| line.starts_with(&format!("laneway_lane_sent_bytes_total{{pid=\"{pid}\","));
    assert!(text.lines().filter(is_ours).any(|line| line.ends_with(",lane=\"mm/memory\"} 120")), "{text}");
    assert_eq!(text.matches("# TYPE laneway_lane_sent_bytes_total counter\n").count(), 1, "{text}");
}

#[test]
fn top_shows_a_jobs_rank_and_rates_and_keeps_its_name_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("a\"b\\\x1b[2J");
    std::os::unix::fs::symlink(COMMAND, &program).unwrap();
    let mut job = common::command(&program, "perf tag_lat --transport tcp --size 8 --time 50s");
    let job = Running::start(job.envs([("PMI_RANK", "3"), ("PMI_SIZE", "4")]));
    let peer = eventually("the job's traffic", || {
        let top = run(&mut laneway("top --json --interval 0.2")).object();
        let ours = top["processes"].as_array()?.iter().find(|it| it["pid"] == job.child.id())?;
        assert!(ours["rank"] == 3 && ours["command"] == "a\"b\\\x1b[2J", "{ours}");
        let mut peers = ours["workers"].as_array()?.iter().filter_map(|it| it["peers"].as_array()).flatten();
        peers.find(|peer| peer["per_second"]["sent_messages"].as_f64() > Some(10.0)).cloned()
    });
    assert!(peer["name"].as_str().unwrap().starts_with("rank 3 (pid "), "{peer}");
    assert!(peer["per_second"]["sent_bytes"].as_f64() > Some(80.0), "{peer}");
    let [table, metrics] = ["top --interval 50ms", "top --prometheus"].map(|it| run(&mut laneway(it)).text());
    assert!(
        table.contains(r#"a"b\\u{1b}[2J"#) && metrics.contains(r#"command="a\"b\\\\u{1b}[2J""#),
        "{table}{metrics}"
    );
}

#[test]
fn top_is_live_on_a_terminal_until_it_is_quit() {
    let (_alone, worker) = (alone(), worker("self"));
    let (mut ends, size) = ([0; 2], libc::winsize { ws_row: 200, ws_col: 160, ws_xpixel: 0, ws_ypixel: 0 });
    // SAFETY: the call fills in two new descriptors, which nothing else owns.
    let [mut keyboard, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut ends[0], &mut ends[1], ptr::null_mut(), ptr::null(), &size), 0);
        ends.map(|end| File::from_raw_fd(end))
    };
    rustix::io::ioctl_fionbio(&keyboard, true).unwrap();
    let terminal = || terminal.try_clone().unwrap();
    let mut top = common::command("setsid".as_ref(), &format!("--ctty {COMMAND} top --interval 50ms"));
    let top = Running::start_with(&mut top, |it| _ = it.stdin(terminal()).stdout(terminal()));
    let mut screen = Vec::new();
    let mut shows = |words: &str| {
        poll_until(&[&worker], || {
            let _ = (&keyboard).read_to_end(&mut screen);
            String::from_utf8_lossy(&screen).contains(words)
        })
    };
    shows("PENDING");
    worker.connect(&worker.address()).unwrap();
    shows("itself");
    keyboard.write_all(b"q").unwrap();
    assert_eq!(top.finish().code, Some(0));
}

#[test]
fn each_access_of_a_batch_is_listed_once_with_the_batchs_stage() {
    let (_alone, [ours, idle]) = (alone(), ["tcp"; 2].map(worker));
    let (out, region) = (connect(&ours, &idle), idle.context().register(vec![0; 8], Access::ALL).unwrap());
    let remote = ours.context().open_remote(&region.key()).unwrap();
    let _gets: Vec<_> = (0..100).map(|_| out.get(&remote, 0, vec![0; 8])).collect();
    let pending = listed(&ask(&[&ours], "why PID --json").object(), "pending");
    let is_get = |it: &Value| it["operation"] == "get" && it["stage"].as_str().unwrap().contains("not be polling");
    assert!(pending.len() == 100 && pending.iter().all(is_get), "{pending:#?}");
}

#[test]
fn a_collective_that_stalls_names_the_rank_that_it_waits_for() {
    let (_alone, has_asked) = (alone(), AtomicBool::new(false));
    let pid = std::process::id();
    let stalled = std::thread::scope(|scope| {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        for rank in 0..2 {
            let (address, has_asked) = (address.clone(), &has_asked);
            scope.spawn(move || {
                let worker = worker("mm,tcp");
                let group = laneway_collectives::Group::join(&worker, &address, rank, 2).unwrap();
                poll_until(&[&worker], || rank == 0 || has_asked.load(Ordering::SeqCst));
                group.barrier().wait().unwrap();
            });
        }
        let stalled = eventually("the stall", || {
            let why = run(&mut laneway(&format!("why {pid}"))).stdout;
            why.contains(" barrier: ").then_some(why)
        });
        has_asked.store(true, Ordering::SeqCst);
        stalled
    });
    assert!(stalled.contains("barrier: it waits for rank 1 of its group of 2"), "{stalled}");
    assert!(!stalled.contains("from anyone"), "{stalled}");
}
