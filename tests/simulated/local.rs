//! Copies on the memory engines, and operations that wait for the caller's work on a device.

use laneway::{Access, After, Class, Element, Error, List, Raw, Reduce};
use laneway_plugin_api::Code;
use laneway_sim::{Call, DEVICE_MEMORY, Fault, Spec};

use crate::memory::{Memory, Pending, Place, Shape, assert_same, is_blank, noise};
use crate::rig::{Rig, with_rig};

const PLACES: [Place; 2] = [Place::Host, Place::Device(0)];
const LENGTHS: [usize; 2] = [100, 300_000];

fn spec() -> Spec {
    Spec::offer().with_engine(2)
}

fn raw(memory: &Memory) -> Raw {
    // SAFETY: each test keeps its memory until its requests have ended.
    unsafe { Raw::new(memory.address(), memory.length) }
}

fn after<B>(work: u64, buffer: B) -> After<B> {
    // SAFETY: any number is a stream of the simulated engine.
    unsafe { After::stream("simdev", work, buffer) }
}

fn blank(rig: &Rig, place: Place, length: usize) -> Memory {
    Memory::blank(&rig.world, place, Shape::Flat(0), length)
}

fn holding(rig: &Rig, place: Place, bytes: &[u8]) -> Memory {
    Memory::holding(&rig.world, place, Shape::Flat(0), bytes)
}

#[test]
fn a_copy_joins_any_two_shapes_and_places() {
    with_rig(spec(), &[], |rig| {
        let forms = PLACES.into_iter().flat_map(|place| [(place, Shape::Flat(1)), (place, Shape::List(37))]);
        for (from, to) in forms.clone().flat_map(|from| forms.clone().map(move |to| (from, to))) {
            let source = Memory::holding(&rig.world, from.0, from.1, noise(1, 5000));
            let sink = Memory::blank(&rig.world, to.0, to.1, 5000);
            rig.succeed(Box::new(rig.workers[0].copy(List::new(source.parts()), List::new(sink.parts()))));
            assert_same(&sink.read(), noise(1, 5000), format_args!("{from:?} to {to:?}"));
        }
    });
}

#[test]
fn more_copies_than_an_engine_takes_all_finish() {
    with_rig(spec(), &[], |rig| {
        let region = rig.workers[0].context().allocate_on(DEVICE_MEMORY.on(1), 800, Access::NONE).unwrap();
        assert_eq!(rig.workers[0].context().class_of(region.as_ptr()), DEVICE_MEMORY.on(1));
        let slice = |at: usize| region.slice(at * 8..at * 8 + 8).unwrap();
        let copies: Vec<_> = (0..100).map(|at| rig.workers[0].copy(noise(at, 8), slice(at))).collect();
        copies.into_iter().for_each(|copy| drop(rig.succeed(Box::new(copy))));
        for at in 0..100 {
            assert_eq!(rig.workers[0].copy(slice(at), vec![0; 8]).wait().unwrap().buffer.1, noise(at, 8));
        }
    });
}

#[test]
fn a_copy_that_cannot_be_made_says_why() {
    with_rig(spec(), &[], |rig| {
        let [one, other] = [0, 1].map(|number| blank(rig, Place::Device(number), 64));
        let worker = &rig.workers[0];
        let error = |copy: Pending| rig.finish(copy).error.unwrap().to_string();
        assert!(error(Box::new(worker.copy(raw(&one), vec![0; 8]))).contains("64 bytes into 8"));
        assert!(error(Box::new(worker.copy(raw(&one), raw(&other)))).contains("simdev:0 to simdev:1"));
        assert!(error(Box::new(worker.copy(after(1, raw(&one)), raw(&one)))).contains("`After`"));
        let reduce = |element, right| Box::new(worker.reduce(Reduce::Sum, element, raw(&one), right, raw(&one)));
        assert!(error(reduce(Element::F32, raw(&other))).contains("on one device"));
        assert!(error(reduce(Element::F32, raw(&one))).contains("no memory engine reduces"));
        rig.world.refuse(Fault::next(Call::Copy, Code::Failed).by_completion());
        assert!(error(Box::new(worker.copy(raw(&one), vec![0; 64]))).contains("the test refused"));
        assert!(worker.context().allocate_on(Class::named("nothing"), 8, Access::NONE).is_err());
    });
}

#[test]
fn a_send_reads_its_buffer_after_the_work_and_keeps_its_turn() {
    for (place, length) in PLACES.into_iter().flat_map(|place| LENGTHS.map(|length| (place, length))) {
        with_rig(spec(), &[], |rig| {
            let [to_second, to_first] = rig.connected();
            let mut memory = blank(rig, place, length);
            rig.world.begin_work(1);
            let sends = (to_second.send(7, after(1, raw(&memory))), to_second.send(7, "later"));
            let receives = [length, 5].map(|length| to_first.receive(7, vec![0; length]));
            rig.step(100);
            assert!(!receives[0].is_done() && !receives[1].is_done());
            memory.fill(noise(2, length));
            rig.world.end_work(1, true);
            rig.until(|| sends.0.is_done() && sends.1.is_done() && receives.iter().all(|it| it.is_done()));
            assert_eq!(receives.map(|it| it.wait().unwrap().buffer), [noise(2, length), b"later"]);
        });
    }
}

#[test]
fn a_receive_matches_in_its_turn_and_writes_after_the_work() {
    for (place, length) in PLACES.into_iter().flat_map(|place| LENGTHS.map(|length| (place, length))) {
        with_rig(spec(), &[], |rig| {
            let [to_second, to_first] = rig.connected();
            let [tagged, streamed, got] = [(); 3].map(|()| blank(rig, place, length));
            let target = holding(rig, place, noise(3, length));
            let (_region, remote) = rig.expose(0, &target);
            rig.world.begin_work(1);
            let waiting = [
                to_first.receive(7, after(1, raw(&tagged))),
                to_first.read_exact(after(1, raw(&streamed))),
                to_first.get(&remote, 0, after(1, raw(&got))),
            ];
            let later = to_first.receive(7, vec![0; 5]);
            to_second.send(7, noise(3, length)).detach();
            to_second.write(noise(3, length)).detach();
            to_second.send(7, "later").detach();
            rig.until(|| later.is_done());
            rig.step(100);
            assert_eq!(later.wait().unwrap().buffer, b"later");
            assert!([&tagged, &streamed, &got].iter().all(|memory| is_blank(&memory.read())));
            rig.world.end_work(1, true);
            waiting.into_iter().for_each(|request| drop(rig.succeed(Box::new(request))));
            for (memory, what) in [(tagged, "tagged"), (streamed, "streamed"), (got, "got")] {
                assert_same(&memory.read(), noise(3, length), what);
            }
        });
    }
}

#[test]
fn work_that_fails_or_is_given_up_fails_only_what_waited_for_it() {
    with_rig(spec(), &[], |rig| {
        let [to_second, to_first] = rig.connected();
        (1..=2).for_each(|work| rig.world.begin_work(work));
        let (failing, cancelled) = (to_second.send(7, after(1, "failed")), to_second.send(7, after(2, "cancelled")));
        let waits = [1, 2].map(|work| rig.workers[0].wait_for(after(work, ())));
        let receive = to_first.receive(7, vec![0; 9]);
        to_second.send(7, "delivered").detach();
        cancelled.cancel();
        waits[1].cancel();
        rig.world.end_work(1, false);
        assert!(matches!(rig.finish(Box::new(failing)).error, Some(Error::Failed(_))));
        assert_eq!(rig.finish(Box::new(cancelled)).error, Some(Error::Cancelled));
        assert!(matches!(
            waits.map(|it| rig.finish(Box::new(it)).error),
            [Some(Error::Failed(_)), Some(Error::Cancelled)]
        ));
        rig.until(|| receive.is_done());
        assert_eq!(receive.wait().unwrap().buffer, b"delivered");

        // SAFETY: no engine has this driver, so nothing looks at the stream.
        let foreign = to_second.send(7, unsafe { After::stream("other", 1, "unsent") });
        assert!(rig.finish(Box::new(foreign)).error.unwrap().to_string().contains("work on other"));
    });
}

#[test]
fn a_read_that_is_cancelled_while_its_bytes_go_to_a_device_ends_with_those() {
    with_rig(spec(), &[], |rig| {
        let ([out, back], sink) = (rig.connected(), blank(rig, Place::Device(0), 200));
        rig.succeed(Box::new(out.write(noise(1, 100))));
        rig.step(100);
        let read = back.read_exact(raw(&sink));
        read.cancel();
        rig.until(|| read.is_done());
        let failed = read.wait().unwrap_err();
        assert_eq!((failed.error, failed.length), (Error::Cancelled, 100));
        assert_same(&sink.read()[..100], noise(1, 100), "read");
    });
}
