//! The queue in which an operation waits its turn, unless it takes the fast path.

use laneway_plugin_api::{Class, Operation as Hop};

use super::{Connection, EndpointId, Phase, cost_of};
use crate::Error;
use crate::engine::link::{Owner, Packet};
use crate::engine::operations::{Direct, Mapped, Question};
use crate::engine::{EndpointKey, Engine, RequestKey, Started};
use crate::memory::Data;
use crate::planner::{Buffer, Goal, Lane, Route};
use crate::request::State;
use crate::wire::{Bytes, Control, Kind};

pub(in crate::engine) struct Message {
    pub kind: Kind,
    pub word: u64,
    pub header: Bytes,
    pub data: Data,
    /// The receiver's class, if it is known.
    pub destination: Option<Class>,
    /// How many remote pieces a put has.
    pub pieces: usize,
}

impl Message {
    pub fn new(kind: Kind, word: u64, header: Bytes, data: Data) -> Message {
        Message { kind, word, header, data, destination: None, pieces: 1 }
    }

    /// The header that follows its announcement. Being announced is all that a synchronous message asks.
    pub fn announced_header(&self) -> &[u8] {
        if self.kind == Kind::SYNCHRONOUS { &[] } else { &self.header }
    }
}

pub(in crate::engine) enum Operation {
    Message(Message),
    /// A get or an atomic that the peer serves, and what awaits its answer.
    Ask(Box<Control>, Option<Question>),
    /// An access to a mapped region that has to wait for a fence.
    Mapped(Box<Mapped>),
    Direct(Box<Direct>),
    Fence,
    Flush,
    /// Ends once the connection is open.
    Connected,
}

impl Operation {
    /// The user's buffer, unless the CPU copies it through a mapping.
    pub fn buffer(&mut self) -> Option<&mut Data> {
        match self {
            Operation::Message(Message { data, .. }) | Operation::Ask(_, Some(Question::Get(data))) => Some(data),
            Operation::Direct(direct) => match &mut **direct {
                Direct::Transfer(.., served) => served.buffer(),
                Direct::Atomic(..) => None,
            },
            _ => None,
        }
    }
}

/// How a message travels.
pub(in crate::engine) enum Way {
    Eager {
        as_bulk: bool,
    },
    /// With the lane on which to offer its payload at once.
    Announced(Option<Lane>),
}

impl Engine {
    /// Queues an operation on `length` bytes, and starts it if its turn has come.
    #[inline(never)]
    pub(in crate::engine) fn post(&mut self, id: EndpointId, length: usize, operation: Operation) -> Started {
        if let Some(error) = self.endpoint_error(id) {
            return self.requests.refuse(error);
        }
        let request = self.requests.start(State::Queued(id.key), length).key();
        self.enqueue(id.key, request, operation);
        self.run_queue(id.key, true);
        self.settle();
        self.started(request)
    }

    /// Posts a message, which need not queue if nothing is before it.
    #[inline]
    pub(in crate::engine) fn post_message(&mut self, id: EndpointId, message: Message) -> Started {
        let (key, length) = (id.key, message.data.length);
        if self.connections.get(key).is_some_and(|connection| connection.fast.below > 0 && connection.id == id)
            && !message.data.has_unknown_class()
            && let Some(way) = self.choose_way(key, &message)
        {
            let request = self.requests.start(State::Detached, length).key();
            self.send_message(key, request, message, way, true);
            if !self.unsent.is_empty() {
                self.settle();
            }
            return self.started(request);
        }
        self.post(id, length, Operation::Message(message))
    }

    pub(in crate::engine) fn enqueue(&mut self, key: EndpointKey, request: RequestKey, operation: Operation) {
        let connection = &mut self.connections[key];
        connection.order.fences_waiting += usize::from(matches!(operation, Operation::Fence));
        connection.waiting.push_back((request, operation));
        connection.fast.below = 0;
    }

    pub fn connected(&mut self, id: EndpointId) -> Started {
        self.post(id, 0, Operation::Connected)
    }

    /// Starts a connection's operations in order, until one has to wait.
    pub(in crate::engine) fn run_queue(&mut self, key: EndpointKey, is_posting: bool) {
        if !self.connections.get(key).is_some_and(|connection| matches!(connection.phase, Phase::Open)) {
            return self.send_early(key);
        }
        self.reopen(key);
        loop {
            let connection = &mut self.connections[key];
            let control = connection.control;
            if !self.links.get(control).is_some_and(|link| !link.is_blocked && link.is_open()) {
                break;
            }
            let Some((request, operation)) = connection.waiting.pop_front() else { break };
            // A program that is posting may post more; in a step of progress, only the queue can.
            let may_hold = is_posting || connection.has_queue();
            if self.requests.state(request) == State::Done && !matches!(operation, Operation::Fence) {
                connection.cancelled -= 1;
            } else if let Some(operation) = self.start(key, request, operation, may_hold) {
                self.connections[key].waiting.push_front((request, operation));
                break;
            }
            self.pump(control);
        }
        self.gate(key);
    }

    /// Starts an operation, or hands it back if it has to wait.
    pub(in crate::engine) fn start(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        mut operation: Operation,
        may_hold: bool,
    ) -> Option<Operation> {
        if operation.buffer().is_some_and(|data| !self.requests.claim_buffer(request, data)) {
            return Some(operation);
        }
        if !self.enter_window(key, operation.window_cost()) {
            return Some(operation);
        }
        match operation {
            Operation::Message(message) => match self.choose_way(key, &message) {
                Some(way) => self.send_message(key, request, message, way, may_hold),
                None => return Some(Operation::Message(message)),
            },
            Operation::Ask(control, question) => self.ask(key, request, *control, question, may_hold),
            Operation::Mapped(_) | Operation::Direct(_) if !self.may_bypass_target(key) => return Some(operation),
            Operation::Direct(direct) => return self.run_direct(key, request, direct, may_hold),
            Operation::Mapped(mapped) => self.run_mapped(key, request, &mapped),
            Operation::Fence if !self.pass_fence(key) => return Some(operation),
            Operation::Fence => {}
            Operation::Flush => self.start_barrier(key, Some(request)),
            Operation::Connected => self.requests.finish(request, Ok(())),
        }
        None
    }

    /// Looks a message up in the threshold table. `None` means that it has to wait, for credit or for the window.
    pub(in crate::engine) fn choose_way(&mut self, key: EndpointKey, message: &Message) -> Option<Way> {
        let source = self.classes.buffer(&message.data);
        // Until the receiver knows better, its buffer is taken to be like the sender's.
        let destination = Buffer::of(message.destination.unwrap_or(source.class));
        let query = (Goal::Send, source, destination);
        let way = self.with_route(key, &query, message.data.length, |route| match route {
            Some(route) if route.eager => Way::Eager { as_bulk: route.operation == Hop::BULK },
            route => Way::Announced(route.and_then(Route::lane_of_whole_offer)),
        });
        if !message.kind.needs_credit() {
            return self.enter_window(key, message.window_cost(&way)).then_some(way);
        }
        let (whole, header) =
            (cost_of(message.header.len() + message.data.length), cost_of(message.announced_header().len()));
        let (way, cost) = match way {
            Way::Eager { .. } if self.may_be_eager(key, whole) => (way, whole),
            Way::Eager { .. } => (Way::Announced(None), header),
            Way::Announced(_) => (way, header),
        };
        if !self.connections[key].credit.covers(cost) {
            self.ask_for_credit(key, cost, header);
            return None;
        }
        Some(way)
    }

    #[inline]
    pub(in crate::engine) fn send_message(
        &mut self,
        key: EndpointKey,
        request: RequestKey,
        message: Message,
        way: Way,
        may_hold: bool,
    ) {
        let lane = match way {
            Way::Eager { as_bulk } => return self.send_eagerly(key, request, message, as_bulk, may_hold),
            Way::Announced(lane) => lane,
        };
        let Connection { sent, credit, .. } = &mut self.connections[key];
        if message.kind.needs_credit() {
            credit.spend(cost_of(message.announced_header().len()));
        }
        sent.messages += 1;
        sent.announced_bytes += message.data.length as u64;
        if message.kind == Kind::PUT {
            self.note_one_sided(key, Some(request), false);
        }
        self.announce(key, request, &message, lane, may_hold);
    }

    fn send_eagerly(&mut self, key: EndpointKey, request: RequestKey, message: Message, as_bulk: bool, may_hold: bool) {
        let (length, cost) = (message.data.length, cost_of(message.header.len() + message.data.length));
        let (kind, is_to_host) = (message.kind, message.destination.is_none_or(|class| class.is_host()));
        let control = self.connections[key].control;
        let packet = if kind == Kind::SYNCHRONOUS {
            self.ask_for_match(key, request, &message)
        } else {
            Packet::new(kind, message.word, message.header).carrying(message.data, 0, length).map(|mut packet| {
                self.requests.set_state(request, State::Leaving(control));
                packet.owner = Owner::Request(request);
                packet
            })
        };
        let mut packet = match packet {
            Ok(packet) => packet.bulk_if(as_bulk),
            Err(error) => return self.requests.finish(request, Err(error)),
        };
        let connection = &mut self.connections[key];
        connection.sent.messages += 1;
        connection.sent.eager_bytes += length as u64;
        if kind.needs_credit() {
            connection.credit.spend(cost);
        }
        if kind == Kind::PUT {
            self.note_one_sided(key, None, is_to_host);
        }
        packet.may_hold = may_hold;
        self.push(control, packet);
    }

    /// A queued operation was cancelled. Its entry is dropped later, with others.
    pub(in crate::engine) fn forget_cancelled(&mut self, key: EndpointKey) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        connection.cancelled += 1;
        if connection.cancelled * 2 > connection.waiting.len() {
            let is_live = |(request, operation): &(RequestKey, Operation)| {
                matches!(operation, Operation::Fence) || self.requests.state(*request) != State::Done
            };
            connection.waiting.retain(is_live);
            connection.cancelled = 0;
        }
        self.wake_link(self.connections[key].control);
    }

    pub(super) fn fail_queue(&mut self, key: EndpointKey, error: &Error) {
        let connection = &mut self.connections[key];
        (connection.cancelled, connection.order.fences_waiting, connection.fast.below) = (0, 0, 0);
        let early = connection.early.as_mut().and_then(|early| early.leaving.take());
        for request in
            early.into_iter().chain(std::mem::take(&mut connection.waiting).into_iter().map(|(request, _)| request))
        {
            self.requests.finish(request, Err(error.clone()));
        }
    }
}
