//! What a client can ask about a context, a worker or an endpoint.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fmt::Write;
use std::sync::{Mutex, PoisonError};

use laneway::{Access, Class, Counters, Operation};
use laneway_config::forms;

use crate::abi::*;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::socket;
use crate::status::{Failure, given, status};
use crate::worker::Worker;

/// Open MPI reads the lines of resources, in exactly this form, to decide whether to use the library.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: Option<&Context>, file: File) {
    let Some(context) = context else { return };
    file.write(&format!("#\n# UCP context of Laneway {}\n#\n", env!("CARGO_PKG_VERSION")));
    for (at, (plugin, device)) in context.devices().enumerate() {
        file.write(&format!("#      resource {at:<2} :  md {at:<2} dev {at:<2} flags -- {plugin}/{}\n", device.name));
    }
    file.write("#\n");
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: Option<&'static Worker>, file: File) {
    let Some(worker) = worker else { return };
    let _entered = worker.enter();
    let name = CStr::from_bytes_until_nul(&worker.name).unwrap_or_default();
    file.write(&format!("#\n# UCP worker {name:?} of Laneway\n#\n#      {:?}\n#\n", worker.inner.address()));
}

/// The threshold table for host memory.
pub fn describe_endpoint(endpoint: laneway::Endpoint) -> String {
    let (here, peer) = (laneway::inspect::Process::here(), endpoint.peer_name());
    let mut text = format!("#\n# UCP endpoint of Laneway, from {here} to {peer}\n#\n");
    // Writing to a string cannot fail.
    let _ = match endpoint.explain(Class::HOST, Class::HOST) {
        Ok(table) => writeln!(text, "#      control lane: {}", table.control_lane).and_then(|()| {
            table.thresholds.iter().try_for_each(|row| {
                writeln!(text, "#      from {:>10} bytes: {}", row.first, row.route.as_deref().unwrap_or("no route"))
            })
        }),
        Err(error) => writeln!(text, "#      {}", error.to_string().replace('\n', "\n#      ")),
    };
    text + "#\n"
}

/// Logs what an endpoint has carried, as it ends.
pub fn log_traffic(endpoint: laneway::Endpoint) {
    if tracing::enabled!(target: "laneway", tracing::Level::INFO)
        && let Ok(Counters { sent_messages, sent_bytes, received_messages, received_bytes, lanes, .. }) =
            endpoint.counters()
    {
        let lanes = lanes.iter().map(|it| it.lane.as_str()).collect::<Vec<_>>().join(", ");
        laneway::log!(
            info,
            "an endpoint sent {sent_messages} messages ({sent_bytes} bytes) and received {received_messages} \
             ({received_bytes} bytes) by [{lanes}], with {}",
            endpoint.peer_name()
        );
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: Option<&Endpoint>, file: File) {
    let Some(endpoint) = endpoint else { return };
    let _entered = endpoint.worker.enter();
    file.write(&describe_endpoint(endpoint.inner));
}

/// Allocates as much host memory as `spec` names before any comma, and says whether peers can map it.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(spec: Text, context: Option<&Context>, file: File) {
    let Some(Context { inner, .. }) = context else { return };
    let spec = spec.get().unwrap_or_default();
    let length = match forms::size(spec.split(',').next().unwrap_or_default()) {
        Ok(length) => length as usize,
        Err(wanted) => return file.write(&format!("#\n# {spec:?} does not begin with {wanted}\n#\n")),
    };
    let is_mapped = |region: laneway::Region| Ok(inner.open_remote(&region.key())?.mapped().is_some());
    let finding = match inner.allocate(length, Access::ALL).and_then(is_mapped) {
        Ok(true) => "peers on this host map it".into(),
        Ok(false) => "this process's workers serve every access".into(),
        Err(error) => error.to_string(),
    };
    file.write(&format!("#\n# UCP memory of Laneway\n#\n#      {length} bytes of host memory: {finding}\n#\n"));
}

/// The name of a plugin or a device here, as a string that lasts. There are only as many as the host has.
fn lasting(name: &str) -> Text {
    static NAMES: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let (name, mut names) =
        (CString::new(name).unwrap_or_default(), NAMES.lock().unwrap_or_else(PoisonError::into_inner));
    let lasting = names.get(&*name).copied().unwrap_or_else(|| Box::leak(name.into_boxed_c_str()));
    names.insert(lasting);
    Text::new(lasting)
}

/// Lists the lanes that are in use, which are none until the endpoint has connected.
fn list_transports(endpoint: &Endpoint, list: Transports) -> Transports {
    let lanes = endpoint.inner.counters().map(|counters| counters.lanes).unwrap_or_default();
    let names = lanes.iter().filter_map(|it| it.lane.split("->").next()?.split_once('/'));
    let mut num_entries = 0;
    for (plugin, device) in names.take(if list.entries.is_null() { 0 } else { list.num_entries as usize }) {
        let entry = Transport { transport_name: lasting(plugin), device_name: lasting(device) };
        // SAFETY: the client's list has as many entries as it states, of the size that it states.
        unsafe {
            let place = list.entries.byte_add(num_entries as usize * list.entry_size);
            place.copy_from_nonoverlapping((&raw const entry).cast(), size_of::<Transport>().min(list.entry_size));
        }
        num_entries += 1;
    }
    Transports { num_entries, ..list }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(endpoint: Option<&Endpoint>, attributes: Masked<EndpointAttributes>) -> Status {
    status(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let _entered = endpoint.worker.enter();
        attributes.name().set(endpoint.name.get());
        attributes.user_data().set(endpoint.user_data.get());
        attributes.transports().get().inspect(|&list| attributes.transports().set(list_transports(endpoint, list)));
        for (side, place) in [attributes.local_sockaddr(), attributes.remote_sockaddr()].into_iter().enumerate() {
            if place.exists() {
                socket::write(endpoint.sockets.get().ok_or(Failure(UCS_ERR_NOT_CONNECTED))?[side], place);
            }
        }
        Ok(())
    })
}

/// The planner's estimate. Until the endpoint has connected, that of the slowest transport here.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: Option<&Endpoint>,
    params: Masked<EstimateParams>,
    estimate: Masked<Estimate>,
) -> Status {
    status(|| {
        let (endpoint, size) = (given(endpoint, "endpoint")?, given(params.message_size().get(), "size")? as u64);
        let _entered = endpoint.worker.enter();
        let time = |fixed_ns: f64, bandwidth_gbs: f64| (fixed_ns + size as f64 / bandwidth_gbs) * 1e-9;
        let rows = endpoint.inner.explain(Class::HOST, Class::HOST).map(|table| table.thresholds).unwrap_or_default();
        let planned = rows.iter().find(|row| (row.first..=row.last).contains(&size) && row.route.is_some());
        let frames = endpoint.worker.context.capabilities().filter(|it| it.operation == Operation::FRAMES);
        let slowest = frames.map(|it| time(it.latency_ns + it.overhead_ns, it.bandwidth_gbs)).fold(0.0, f64::max);
        estimate.estimated_time().set(planned.map_or(slowest, |row| time(row.fixed_ns, row.bandwidth_gbs)));
        Ok(())
    })
}
