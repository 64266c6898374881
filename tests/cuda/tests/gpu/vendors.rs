//! A host that has both vendors' libraries.

use std::ffi::CStr;
use std::{fs, ptr};

use laneway::{Access, Class, Raw};
use laneway_cuda_rig::cuda::{Buffer, Kind, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::party::{Party, by_ipc, finish};
use laneway_cuda_rig::{log, vendor};
use laneway_testing::pair::{pattern, worker};

on!([stand_in: Mixed] 1:
    a_library_is_loaded_for_its_own_memory_alone,
    memory_is_known_as_soon_as_its_library_is_loaded,
);
on!([stand_in: Mixed] 2:
    host_memory_loads_neither_library,
    host_memory_initialises_neither_library,
    messages_pass_between_vendors,
);

const CUDA: &CStr = c"libcuda.so.1";
const HIP: &CStr = c"libamdhip64.so.6";

/// Whether the process has loaded CUDA's, and HIP's.
fn loaded() -> [bool; 2] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    ["libcuda_stand_in.so", "libamdhip64"].map(|file| maps.contains(file))
}

/// Memory on AMD's first GPU, which is never freed.
struct AmdBuffer(u64, usize);

impl AmdBuffer {
    fn holding(bytes: &[u8]) -> AmdBuffer {
        let mut address = 0_u64;
        hip!(hipMalloc(&raw mut address, bytes.len()));
        hip!(hipMemcpyAsync(address, bytes.as_ptr(), bytes.len(), 4, 0));
        hip!(hipStreamSynchronize(0));
        AmdBuffer(address, bytes.len())
    }

    fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.1];
        hip!(hipMemcpyAsync(bytes.as_mut_ptr(), self.0, self.1, 4, 0));
        hip!(hipStreamSynchronize(0));
        bytes
    }

    fn whole(&self) -> Raw {
        // SAFETY: the memory stays valid.
        unsafe { Raw::new(self.0 as *const u8, self.1) }
    }
}

fn pass_host_memory(rank: &Rank) {
    let party = Party::join(rank, "^gdr_copy");
    let plugins = party.worker.context().plugins().iter().filter(|it| it.problem.is_none());
    assert_eq!(plugins.filter(|it| it.name.starts_with("cuda") || it.name.starts_with("rocm")).count(), 4);
    [(0, 1), (1, 0)].into_iter().for_each(|ends| party.pass(ends, Kind::Host, 1, &[8, 4 << 20]));
    assert_eq!(log::count(""), 0);
}

fn host_memory_loads_neither_library(rank: &Rank) {
    pass_host_memory(rank);
    assert_eq!(loaded(), [false; 2]);
}

fn host_memory_initialises_neither_library(rank: &Rank) {
    let mut word = 0_u64;
    let word = ptr::from_mut(&mut word) as u64;
    // SAFETY: each writes at most a word.
    let ask = || unsafe {
        [vendor::call(CUDA, c"cuDeviceGetCount", &[word]), vendor::call(HIP, c"hsa_system_get_info", &[0, word])]
    };
    let refusals = ask();
    pass_host_memory(rank);
    assert!(ask() == refusals && !refusals.contains(&0));
}

fn a_library_is_loaded_for_its_own_memory_alone(_: &Rank) {
    let worker = worker(&[]);
    for (kind, expected) in [("rocm", [false, true]), ("cuda", [true, true])] {
        let region = worker.context().allocate_on(Class::named(kind), 100, Access::ALL).unwrap();
        assert_eq!((region.class().kind, loaded()), (Class::named(kind).kind, expected));
    }
}

fn memory_is_known_as_soon_as_its_library_is_loaded(_: &Rank) {
    let (worker, mapped) = (worker(&[]), vec![0_u8; 64 << 20]);
    let kind_at = |address| worker.context().class_of(address as *const u8).kind;
    assert_eq!(kind_at(mapped.as_ptr() as u64), Class::HOST.kind);
    use_gpu(0);
    let nvidias = Buffer::new(Kind::Plain, 100);
    assert_eq!((kind_at(nvidias.address), loaded()), (Class::named("cuda").kind, [true, false]));
    assert_eq!(kind_at(mapped.as_ptr() as u64), Class::HOST.kind);
    assert_eq!(kind_at(AmdBuffer::holding(&[0; 100]).0), Class::named("rocm").kind);
}

/// Each rank has a GPU of another vendor's.
fn messages_pass_between_vendors(rank: &Rank) {
    for transports in ["^gdr_copy", "^gdr_copy,^mm"] {
        let party = Party::join(rank, transports);
        for length in [8, (5 << 20) + 3] {
            let (peer, [ours, theirs]) =
                (party.peer(), [rank.index, 1 - rank.index].map(|it| pattern(it as u64, length)));
            let exchange = |from, into| [peer.send(1, from), peer.receive(1, into)].into_iter().for_each(finish);
            let received = if party.is_first() {
                use_gpu(0);
                let [source, sink] = [&ours; 2].map(|bytes| Buffer::holding(Kind::Plain, bytes));
                exchange(source.whole(), sink.whole());
                sink.read()
            } else {
                let [source, sink] = [&ours; 2].map(|bytes| AmdBuffer::holding(bytes));
                exchange(source.whole(), sink.whole());
                sink.read()
            };
            assert!(received == theirs);
        }
        assert_eq!((by_ipc(party.peer()), loaded()), (0, [party.is_first(), !party.is_first()]));
    }
}
