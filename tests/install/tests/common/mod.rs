//! Every operation between two workers, on memory of any kind.

#![allow(dead_code, reason = "each test program uses a part")]

use laneway::{Access, AtomicOp, Raw, Worker};
use laneway_install_tests::Folder;
use laneway_testing::finish;
use laneway_testing::pair::{pattern, step_until, worker};

/// A buffer that lives as long as this.
pub trait Memory {
    fn address(&self) -> *mut u8;
    fn load(&self) -> Vec<u8>;
}

pub struct Host(*mut [u8]);

impl Host {
    pub fn holding(bytes: &[u8]) -> Box<dyn Memory> {
        Box::new(Host(Box::into_raw(bytes.into())))
    }
}

impl Memory for Host {
    fn address(&self) -> *mut u8 {
        self.0.cast()
    }

    fn load(&self) -> Vec<u8> {
        // SAFETY: it owns the bytes, and no operation is under way.
        unsafe { &*self.0 }.to_vec()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: the bytes came from a box.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Makes memory that holds these bytes.
pub type Holding<'a> = &'a dyn Fn(&[u8]) -> Box<dyn Memory>;

/// Moves each size from `source`'s memory to `sink`'s by every operation, and requires that `lane` alone carried it.
pub fn carry_everything(near: &Worker, far: &Worker, lane: &str, source: Holding, sink: Holding) {
    let (both, to, from) = ([near, far], near.connect(&far.address()).unwrap(), far.connect(&near.address()).unwrap());
    let (arrivals, arrived) = std::sync::mpsc::channel();
    far.set_handler(1, move |_, message| arrivals.send(message.keep()).unwrap());
    for length in [1, 4096, 100_000, (3 << 20) + 1] {
        for operation in ["send", "synchronous", "active", "stream", "put", "get"] {
            let bytes = pattern((length + operation.len()) as u64, length);
            let (sent, got) = (source(&bytes), sink(&vec![0; length]));
            // SAFETY: both outlive the requests and the regions, which end below.
            let [from_raw, into_raw] = [&sent, &got].map(|memory| unsafe { Raw::new(memory.address(), length) });
            // SAFETY: as above.
            let open =
                |memory: &dyn Memory| unsafe { far.context().register_raw(memory.address(), length, Access::ALL) };
            let (sending, receiving) = match operation {
                "send" => (to.send(7, from_raw), Some(from.receive(7, into_raw))),
                "synchronous" => (to.send_synchronous(7, from_raw), Some(far.receive(7, into_raw))),
                "stream" => (to.write(from_raw), Some(from.read_exact(into_raw))),
                "active" => {
                    let (sending, mut kept) = (to.send_active(1, b"header", from_raw), None);
                    step_until(&both, || arrived.try_recv().map(|message| kept = Some(message)).is_ok());
                    (sending, Some(kept.unwrap().resume(far).unwrap().receive(into_raw)))
                }
                _ => {
                    let region = open(if operation == "put" { &*got } else { &*sent }).unwrap();
                    let remote = near.context().open_remote(&region.key()).unwrap();
                    let access =
                        if operation == "put" { to.put(&remote, 0, from_raw) } else { to.get(&remote, 0, into_raw) };
                    finish!(both, to.flush()).unwrap();
                    step_until(&both, || access.is_done() && region.is_quiet());
                    (access, None)
                }
            };
            for request in receiving.into_iter().chain([sending]) {
                finish!(both, request).unwrap_or_else(|error| panic!("{operation} of {length} bytes: {error}"));
            }
            assert!(got.load() == bytes, "{operation} of {length} bytes over {lane} changed them");
        }
    }
    let word = far.context().register(vec![0; 16], Access::ALL).unwrap();
    let (remote, offset) = (near.context().open_remote(&word.key()).unwrap(), word.as_ptr().align_offset(8) as u64);
    let add = || finish!(both, to.fetch_atomic(&remote, offset, AtomicOp::Add(5_u64))).unwrap().value;
    assert_eq!([add(), add()], [0, 5]);

    let lanes = to.counters().unwrap().lanes;
    assert!(!lanes.is_empty() && lanes.iter().all(|it| it.lane.starts_with(lane)), "{lanes:?}");
    far.remove_handler(1);
}

/// Builds a copy of the example transport against a header, drops it on the plugin path, and carries everything by it.
pub fn carries_every_operation(header: &str, source: &str) {
    let folder = Folder::default();
    folder.write("laneway_plugin.h", header);
    folder.write("unix.c", source);
    folder.run("cc -shared -fPIC -I. unix.c -o liblaneway_unix.so");
    let path = folder.path("");
    let [near, far] = [(); 2].map(|()| worker(&[("plugin_path", path.to_str().unwrap()), ("transports", "unix")]));
    carry_everything(&near, &far, "unix/", &Host::holding, &Host::holding);
}
