//! The GPUs, and which of them a process sees.

use std::env;

/// Who has an NVLink to whom: two cliques of four, and each GPU to its twin in the other.
const DGX_1: &str = "11111000,11110100,11110010,11110001,10001111,01001111,00101111,00011111";

/// Each holds two blocks of the largest size.
pub const MULTIPROCESSORS: u32 = 132;

pub struct Machine {
    peers: Vec<Vec<char>>,
    /// The GPU that each ordinal stands for.
    pub visible: Vec<u8>,
}

impl Machine {
    pub fn from_environment() -> Machine {
        let rows = env::var("LANEWAY_TEST_PEERS").unwrap_or(DGX_1.into());
        let peers: Vec<Vec<char>> = rows.split(',').map(|row| row.chars().collect()).collect();
        let all = || 0..peers.len() as u8;
        let named = |name: &str| {
            let digits = name.strip_prefix("GPU-").map(|uuid| uuid.replace('-', ""));
            let spell = |gpu| Machine::uuid(gpu).map(|byte| format!("{byte:02x}")).concat();
            all().find(|&gpu| name == gpu.to_string() || digits == Some(spell(gpu)))
        };
        let visible = match env::var("CUDA_VISIBLE_DEVICES") {
            Ok(names) => names.split(',').map_while(named).collect(),
            Err(_) => all().collect(),
        };
        Machine { peers, visible }
    }

    pub fn uuid(gpu: u8) -> [u8; 16] {
        let mut uuid = *b"laneway stand-in";
        uuid[0] = gpu;
        uuid
    }

    pub fn has_access(&self, from: u8, to: u8) -> bool {
        self.peers[usize::from(from)][usize::from(to)] != '0'
    }

    pub fn has_nvlink(&self, from: u8, to: u8) -> bool {
        self.peers[usize::from(from)][usize::from(to)] == '1'
    }
}
