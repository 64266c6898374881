//! Granting device memory.

use std::collections::HashMap;
use std::sync::Mutex;

use laneway_gpu::{Allocation, Driver, Handle, Sharing};
use laneway_local::link::Address;
use laneway_local::system::mix;
use laneway_local::{Grants, Terms};
use laneway_plugin_api::{Code, Registration, Result};

use super::exporter::Exporter;
use super::{Note, Source};
use crate::remote::{AFTERLIFE, Identity, lock, this_process};

pub struct Owner {
    driver: Driver,
    grants: Grants,
    exported: Mutex<Exported>,
}

#[derive(Default)]
struct Exported {
    /// Started for the first memory that needs it.
    exporter: Option<Exporter>,
    /// What it knows each grant by.
    secrets: HashMap<u64, u64>,
}

impl Owner {
    pub fn new(driver: Driver) -> Owner {
        Owner { driver, grants: Grants::new(AFTERLIFE), exported: Mutex::default() }
    }

    pub fn grant(&self, address: u64, length: u64, access: u32) -> Result<Registration> {
        let allocations = self.allocations(address, length)?;
        let (first, ids) = (allocations[0], allocations[1..].iter().map(|it| it.id));
        // Only this process can wait for its own plain copies.
        if self.driver.vendor().may_copy_late(&first) {
            let why =
                "a kernel has run since before Laneway saw the CUDA context, so a peer could overtake a cudaMemcpy";
            return Err(Code::RefusedBuffer.because(why));
        }
        let memory = Identity {
            owner: this_process(),
            id: ids.fold(first.id, |all, id| mix(mix(0, [all]), [id])),
            base: first.base,
            length: allocations.iter().map(|it| it.length).sum(),
        };
        let gpu = self.driver.gpu(first.gpu)?.id();
        let grant =
            |source| self.grants.grant(Terms { address, length, access, note: Note { memory, gpu, source }.encode() });
        if first.sharing == Sharing::Plain
            && let Handle::Plain(bytes) = self.driver.export(&first)?
        {
            return grant(Source::Handle(bytes));
        }
        let Exported { exporter, secrets } = &mut *lock(&self.exported);
        // A forked child has no thread.
        let running = exporter.take().filter(Exporter::is_running).map_or_else(|| Exporter::start(self.driver), Ok)?;
        let exporter = exporter.insert(running);
        let address @ Address { secret, .. } = exporter.add(allocations)?;
        let made = grant(Source::Exporter(address)).inspect_err(|_| exporter.remove(secret))?;
        secrets.insert(made.handle, secret);
        Ok(made)
    }

    pub fn revoke(&self, grant: u64) -> bool {
        // The handle may be given out again as soon as it is revoked, so the lock is held until its secret is gone.
        let Exported { exporter, secrets } = &mut *lock(&self.exported);
        let has_ended = self.grants.revoke(grant);
        if let (Some(secret), Some(exporter)) = (secrets.remove(&grant), exporter) {
            exporter.remove(secret);
        }
        has_ended
    }

    /// The allocation that holds a region, or its chunks of virtual memory.
    fn allocations(&self, address: u64, length: u64) -> Result<Vec<Allocation>> {
        let refused = |why: &'static str| Code::RefusedBuffer.because(why);
        let find = |address| {
            let found = self.driver.find(address).filter(|it| it.sharing != Sharing::Private && it.holds(address, 1));
            found.ok_or_else(|| refused("the region is not all device memory that can be exported"))
        };
        let mut last = find(address)?;
        let mut allocations = vec![last];
        while last.base + last.length - address < length {
            let next = find(last.base + last.length)?;
            if [last.sharing, next.sharing] != [Sharing::Virtual; 2] || next.gpu != last.gpu {
                return Err(refused("the region spans several allocations, or several GPUs"));
            }
            allocations.push(next);
            last = next;
        }
        Ok(allocations)
    }
}
