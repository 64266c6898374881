//! Opening a worker, and learning every rank's through the client's own allgather.

use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ptr;

use laneway::Worker;
use laneway_collectives::{Member, this_host};
use laneway_config::ucx::Config;

use crate::abi::*;
use crate::log;

/// A job on one host needs no other plugin, and so opens no port.
const WITHIN_HOST: [&str; 5] = ["mm", "cuda_copy", "cuda_ipc", "rocm_copy", "rocm_ipc"];

/// The ranks of a context.
pub struct Roster {
    pub rank: usize,
    /// Each rank's worker, if it has one.
    pub members: Vec<Option<Member>>,
}

/// The same in all processes of one build.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// There is none if the settings leave mm out.
pub fn open_worker(is_on_one_host: bool) -> Result<Option<Worker>, Box<dyn Error>> {
    let config = Config::read(None, None)?;
    let mut settings = config.settings()?;
    log::start(settings.log(), config.log_file());
    let plugins: Vec<_> = WITHIN_HOST.into_iter().filter(|plugin| settings.transports().allows(plugin)).collect();
    if !plugins.contains(&"mm") {
        return Ok(None);
    }
    if is_on_one_host {
        settings.set("transports", &plugins.join(","))?;
    }
    settings.set("route", "auto")?;
    Ok(Some(laneway::open_with(settings)?.worker()?))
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
    /// `open` is told whether all ranks are on one host. A rank that gets no worker takes part too, so that all know which
    /// teams cannot be served.
    pub fn exchange(
        client: &OutOfBand,
        open: impl FnOnce(bool) -> Option<Worker>,
    ) -> Result<(Roster, Option<Worker>), Status> {
        if client.oob_ep >= client.n_oob_eps {
            return Err(UCC_ERR_INVALID_PARAM);
        }
        let host = this_host().to_le_bytes();
        let worker = open(allgather(client, &host)?.chunks(host.len()).all(|other| other == host));
        let mut own = worker.as_ref().map(|worker| Member::of(worker).to_bytes()).unwrap_or_default();
        let lengths = allgather(client, &(own.len() as u16).to_le_bytes())?;
        own.resize(lengths.as_chunks().0.iter().map(|&length| u16::from_le_bytes(length)).fold(1, u16::max).into(), 0);
        let members = allgather(client, &own)?.chunks(own.len()).map(|bytes| Member::from_bytes(bytes).ok()).collect();
        Ok((Roster { rank: client.oob_ep as usize, members }, worker))
    }
}
