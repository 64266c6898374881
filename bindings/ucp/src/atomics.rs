//! Who does the atomics on a region: the CPU, for which the owner may have to poll, or an RDMA adapter.

use laneway::{Access, Region};

use crate::abi::*;

#[derive(Clone, Copy)]
pub enum Atomics {
    Cpu,
    /// An adapter does those of 8 bytes, except where every peer can map the memory.
    Guess {
        is_one_host: bool,
    },
    Device,
}

/// What peers may do to a region, and the right that gives its atomics to an adapter.
#[derive(Clone, Copy)]
pub struct Rights(Access, Option<Access>);

impl Atomics {
    /// For a context that has an adapter with atomics.
    pub fn choose(wants_adapter: Option<bool>, params: Masked<ContextParams>) -> Atomics {
        let job = params.estimated_num_eps().get().zip(params.estimated_num_ppn().get());
        match wants_adapter {
            _ if params.features().get().unwrap_or(0) & (UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64) == 0 => Atomics::Cpu,
            Some(false) => Atomics::Cpu,
            Some(true) => Atomics::Device,
            None => Atomics::Guess { is_one_host: job.is_some_and(|(peers, on_host)| peers <= on_host) },
        }
    }

    pub fn on_allocated(self, access: Access) -> Rights {
        match self {
            Atomics::Cpu | Atomics::Guess { is_one_host: true } => Rights(access, None),
            Atomics::Guess { .. } => Rights(access, Some(Access::WIDE_ADAPTER_ATOMIC)),
            Atomics::Device => Rights(access, Some(Access::ADAPTER_ATOMIC)),
        }
    }

    /// For an atomic of 4 bytes an adapter rewrites 8, which can undo a CPU's store to the rest. So the CPU keeps those
    /// on a range where that rest could be some other variable of the client's.
    pub fn on_clients(self, access: Access, address: *mut u8, length: usize) -> Rights {
        let shares_a_word = matches!(address.addr() % 8, 1..=4) || address.addr().wrapping_add(length) % 8 >= 4;
        match self {
            Atomics::Cpu => Rights(access, None),
            Atomics::Device if !shares_a_word => Rights(access, Some(Access::ADAPTER_ATOMIC)),
            Atomics::Device | Atomics::Guess { .. } => Rights(access, Some(Access::WIDE_ADAPTER_ATOMIC)),
        }
    }
}

impl Rights {
    /// Makes the region. If no adapter takes it for atomics, the CPU does them, and its key tells peers so.
    pub fn open(self, make: impl Fn(Access) -> laneway::Result<Region>) -> laneway::Result<Region> {
        match self {
            Rights(Access::ALL, Some(adapter)) => make(Access::ALL | adapter).or_else(|_| make(Access::ALL)),
            Rights(access, _) => make(access),
        }
    }
}
