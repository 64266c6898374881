//! The routes of long host messages, which follow what their [trials](super::trial) have measured.
//!
//! Endpoints that would share a threshold table share their trials.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::routes::REMEMBERED;
use super::trial::Trial;
use super::{Endpoint, Endpoints, Message, Way};
use crate::key::{EndpointKey, RequestKey};
use crate::planner::{Buffer, Goal, Lane, Part, Problem, Rivals, Route, SHORTEST_TIMED, Side};
use crate::{Map, Measurement, clock, limits};

/// Messages in a trial's block. A window of 64 fits twice.
const BLOCK: u64 = 128;
/// Messages that are this many times their claimed cost apart start no trial.
const RARE: f64 = 32.0;

/// What a lane within a host is taken to hold. The rest of an eager burst would move only as its sender polls.
const LANE_ROOM: u64 = 128 << 10;

type Range = (Rivals, Trial<RequestKey>);

/// The ranges of sizes that have a runner-up, in order.
pub(super) type Ranges = Rc<RefCell<Vec<Range>>>;

/// By whether they are for puts and gets, the address of the peer's side, the control lane, and what is disabled. Each
/// holds that side.
pub(super) type SharedRanges = Map<(bool, usize, Lane, Vec<Part>), (Ranges, Arc<Side>)>;

/// The shortest message that is timed, and the length of a block. A simulation may shrink both.
#[inline]
fn scale() -> (u64, u64) {
    if limits::is_tight() { (64, 2) } else { (SHORTEST_TIMED, BLOCK) }
}

fn find(ranges: &mut [Range], size: u64) -> Option<&mut Range> {
    ranges.iter_mut().find(|(rivals, _)| size <= rivals.last).filter(|(rivals, _)| rivals.first <= size)
}

fn start(problem: &Problem) -> Ranges {
    let (shortest, block) = scale();
    let range = |rivals: Rivals| {
        let claimed = rivals.routes[0].cost.at(rivals.first) / rivals.first as f64;
        let trial = match limits::is_tight() {
            true => Trial::new(block, f64::MAX, false),
            false => Trial::new(block, RARE * claimed, rivals.is_unlikely),
        };
        (rivals, trial)
    };
    Rc::new(RefCell::new(problem.rivals(shortest).into_iter().map(range).collect()))
}

impl Endpoints {
    /// Looks at the range that a message is in, if it is timed.
    #[inline]
    fn with_range<R>(&mut self, key: EndpointKey, message: &Message, look: impl FnOnce(&mut Range) -> R) -> Option<R> {
        let (size, is_access) = (message.data.length as u64, message.kind.is_access());
        if size < scale().0
            || self.transport.classes.buffer(&message.data) != Buffer::HOST
            || message.destination.is_some_and(|(class, _)| !class.is_host())
        {
            return None;
        }
        if self.all[key].routes.ranges[usize::from(is_access)].is_none() {
            self.share_ranges(key, is_access);
        }
        find(&mut self.all[key].routes.ranges[usize::from(is_access)].as_ref()?.borrow_mut(), size).map(look)
    }

    #[cold]
    fn share_ranges(&mut self, key: EndpointKey, is_access: bool) {
        let (shared_as, found) =
            self.with_problem(key, (Goal::Send, Buffer::HOST, Buffer::HOST, is_access), &[], |it, peer| {
                let key =
                    (is_access, Arc::as_ptr(peer).addr(), it.control, it.disabled.iter().map(|it| it.what).collect());
                let found = self.ranges.get(&key).cloned().unwrap_or_else(|| (start(it), peer.clone()));
                (key, found)
            });
        if self.ranges.len() == REMEMBERED {
            self.ranges.clear();
        }
        self.all[key].routes.ranges[usize::from(is_access)] = Some(found.0.clone());
        self.ranges.insert(shared_as, found);
    }

    /// The way of the runner-up, if a message is to take that.
    #[inline]
    pub(super) fn measured_way(&mut self, key: EndpointKey, message: &Message) -> Option<Way> {
        let (Endpoint { credit, received, outbound, routes, .. }, size) =
            (&mut self.all[key], message.data.length as u64);
        let (heard, sent) = (received.messages.get(), outbound.sent.eager_bytes.get());
        if routes.last_heard.0 != heard {
            routes.last_heard = (heard, sent);
        }
        let (is_ahead, overflows) = (credit.receiver_is_behind, sent - routes.last_heard.1 + size > LANE_ROOM);
        self.with_range(key, message, |(Rivals { routes: [guess, other], .. }, trial)| {
            // To run ahead of a receiver would only seem faster, and fill its memory. What a burst costs, only a trial sees.
            let takes_other = match (guess.eager, other.eager) {
                (_, true) => trial.next == 1 && !is_ahead,
                (true, false) => trial.next == 1 || is_ahead || (overflows && !trial.is_brisk()),
                (false, false) => trial.next == 1,
            };
            takes_other.then(|| Way::of(other, other.wish()))
        })?
    }

    #[inline]
    pub(super) fn time_message(&mut self, key: EndpointKey, request: RequestKey, message: &Message) {
        if (message.data.length as u64) < scale().0 {
            return;
        }
        let requests = self.requests.clone();
        self.with_range(key, message, |(_, trial)| {
            trial.count(request, message.data.length as u64, |send| requests.is_done(send), clock::now)
        });
    }

    /// The runner-up for messages of this size, if it has won.
    pub(super) fn measured_route(&self, key: EndpointKey, size: u64) -> Option<Route> {
        let mut ranges = self.all[key].routes.ranges[0].as_ref()?.borrow_mut();
        find(&mut ranges, size).filter(|(_, trial)| trial.chosen == 1).map(|(rivals, _)| rivals.routes[1].clone())
    }

    /// What has been timed of an endpoint's messages. The problem must be theirs.
    pub(super) fn measurements(&self, key: EndpointKey, problem: &Problem) -> Vec<Measurement> {
        let Some(ranges) = &self.all[key].routes.ranges[0] else { return Vec::new() };
        let mut all = Vec::new();
        for (Rivals { first, last, routes, .. }, trial) in ranges.borrow().iter() {
            for (number, (route, pace)) in routes.iter().zip(trial.paces).enumerate() {
                let size = trial.mean_size().unwrap_or(*first);
                all.extend(pace.map(|pace| Measurement {
                    first: *first,
                    last: *last,
                    route: problem.route_name(route),
                    size,
                    claimed_ns: route.cost.at(size),
                    measured_ns: pace * size as f64,
                    is_chosen: number == trial.chosen,
                }));
            }
        }
        all
    }
}
