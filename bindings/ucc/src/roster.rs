//! Opening a worker, and learning every rank's through the client's own allgather.

use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ptr;

use laneway::Worker;
use laneway_collectives::Member;
use laneway_config::ucx::Config;

use crate::abi::*;
use crate::log;

/// Only teams on one host are served, and device memory is staged, so no other plugin is needed.
const PLUGINS: [&str; 2] = ["mm", "cuda_copy"];

/// The ranks of a context.
pub struct Roster {
    pub rank: usize,
    /// Each rank's worker, if it has one that mm reaches from here.
    pub members: Vec<Option<Member>>,
}

/// The same in all processes of one build.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// There is none if the settings leave mm out.
pub fn open_worker() -> Result<Option<Worker>, Box<dyn Error>> {
    let config = Config::read(None, None)?;
    let mut settings = config.settings()?;
    log::start(settings.log(), config.log_file());
    let plugins: Vec<_> = PLUGINS.into_iter().filter(|plugin| settings.transports().allows(plugin)).collect();
    if !plugins.contains(&"mm") {
        return Ok(None);
    }
    settings.set("transports", &plugins.join(","))?;
    settings.set("route", "auto")?;
    Ok(Some(laneway::open_with(settings)?.worker()?))
}

/// The same for all processes that mm reaches: those of one user, in one network namespace of one host.
fn neighbourhood() -> std::io::Result<[u8; 8]> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id")?;
    let namespace = rustix::fs::stat("/proc/thread-self/ns/net")?.st_ino;
    Ok(hash((boot, namespace, rustix::process::geteuid().as_raw())).to_le_bytes())
}

fn allgather(client: &OutOfBand, own: &[u8]) -> Result<Vec<u8>, Status> {
    let OutOfBand { allgather: Some(start), req_test: Some(test), req_free: Some(free), .. } = *client else {
        return Err(UCC_ERR_INVALID_PARAM);
    };
    let (mut all, mut request) = (vec![0; own.len() * client.n_oob_eps as usize], ptr::null_mut());
    let mut status = start(own.as_ptr(), all.as_mut_ptr(), own.len(), client.coll_info, &mut request);
    if status == UCC_OK {
        status = std::iter::repeat_with(|| test(request)).find(|&status| status != UCC_INPROGRESS).unwrap_or(UCC_OK);
        free(request);
    }
    if status == UCC_OK { Ok(all) } else { Err(status) }
}

impl Roster {
    /// A rank that has no worker takes part too, so that all know which teams cannot be served.
    pub fn exchange(client: &OutOfBand, worker: Option<&Worker>) -> Result<Roster, Status> {
        if client.oob_ep >= client.n_oob_eps {
            return Err(UCC_ERR_INVALID_PARAM);
        }
        let here = worker.zip(neighbourhood().ok());
        let mut own =
            here.map(|(worker, place)| [&place[..], &Member::of(worker).to_bytes()].concat()).unwrap_or_default();
        let lengths = allgather(client, &(own.len() as u16).to_le_bytes())?;
        let longest = lengths.as_chunks().0.iter().map(|&length| u16::from_le_bytes(length)).fold(1, u16::max).into();
        own.resize(longest, 0);
        let read = |bytes: &[u8]| Member::from_bytes(bytes.strip_prefix(&here?.1)?).ok();
        Ok(Roster {
            rank: client.oob_ep as usize,
            members: allgather(client, &own)?.chunks(longest).map(read).collect(),
        })
    }
}
