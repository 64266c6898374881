//! The way that a put or a get would take, in words.

use std::borrow::Cow;
use std::sync::Arc;

use laneway_plugin_api::Class;

use super::{Batches, rails};
use crate::Result;
use crate::key::EndpointId;
use crate::memory::{Action, Data, OneSided, Remote};
use crate::planner::{Buffer, Goal};
use crate::rndv::Transfers;

impl Batches {
    /// The route of an access to `size` bytes of host memory here.
    pub fn route(
        &self,
        transfers: &mut Transfers,
        id: EndpointId,
        remote: &Arc<Remote>,
        is_put: bool,
        size: u64,
    ) -> Result<String> {
        // SAFETY: only its length and class are looked at.
        let data = unsafe { Data::host(std::ptr::dangling(), size as usize) };
        let (action, operation) = if is_put { (Action::Put(data, None), "put") } else { (Action::Get(data), "get") };
        let access =
            OneSided { remote: Cow::Borrowed(remote), pieces: vec![(0, size)].into(), action, local_region: 0 };
        access.check()?;
        if access.is_mapped() {
            return Ok("mapped".into());
        }
        if let Some((port, _)) = self.direct_port(transfers, remote, data).transpose()? {
            let model = &transfers.endpoints.transport.ports[port].model;
            return Ok(format!("direct {}/{}", model.plugin, model.name));
        }
        let endpoints = &mut transfers.endpoints;
        endpoints.check_routes(id)?;
        let adapters = access.adapters().filter(|_| self.context.0.access_policy.route.is_none());
        // An adapter's route is the links that are up.
        if let Some(error) = adapters.and(endpoints[id.key].failure()) {
            return Err(error.clone());
        }
        let shares = adapters.map(|adapters| rails::shares(endpoints, id.key, adapters, &access)).unwrap_or_default();
        let lanes: Vec<_> = shares.iter().filter_map(|&(link, ..)| endpoints.link_name(link)).collect();
        if !lanes.is_empty() {
            return Ok(format!("adapter {} {operation}", lanes.join(" + ")));
        }
        let (ours, theirs) = (Buffer::of(Class::HOST), Buffer::of(remote.key.class));
        // The target sends the reply to a get, and from host memory it chooses as this side would.
        let is_sent = is_put || theirs.class.is_host();
        let query = if is_sent { (Goal::Send, ours, theirs, true) } else { (Goal::Fetch(None), theirs, ours, true) };
        Ok(format!("target's worker, {}", endpoints.route_name(id.key, query, None, size)?))
    }
}
