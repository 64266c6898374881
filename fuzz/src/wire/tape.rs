//! The transport `tape`. It reports whatever it is told to, and keeps what it is given.
//!
//! It claims every operation, and finishes each when told to. It writes all the local memory that it may, and no
//! remote memory. Every port of a worker shares the worker's deck.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use laneway_plugin_api::abi::Bytes;
use laneway_plugin_api::{
    Armed, Atomic, Capability, Class, Code, Device, DeviceFlags, Domain, Events, Head, Key, LinkId, Operation, Piece,
    Pointer, Port, Posted, Registration, Result, Span, Token, Transport, Values, export_plugin,
};

export_plugin!(transport "tape": TapeDomain);

/// The device whose links come up through set-up messages.
pub const RELAYED: usize = 2;

thread_local! {
    /// The deck of the worker that is being made.
    pub static NEXT: RefCell<Shared> = RefCell::default();
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Deck>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Deck> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

/// What a link has to report.
pub enum News {
    Up,
    Accepted(u64),
    Setup(Vec<u8>),
    Frame(Head, Vec<u8>, u32),
    Completion(Token, Result<u64>),
    Down,
}

/// What a worker has done that its peer would notice.
pub enum Output {
    Connect {
        port: usize,
        link: LinkId,
        is_dialled: bool,
    },
    /// It has made a link from the set-up message of the peer's link `theirs`.
    Join {
        link: LinkId,
        theirs: LinkId,
    },
    Frame(LinkId, Head, Vec<u8>, u32),
    Fetch(Token),
    Close(LinkId),
}

pub struct Link {
    port: usize,
    pub is_up: bool,
    pub is_ending: bool,
    /// What the last frame left to be placed.
    unplaced: usize,
}

pub struct Call {
    pub link: LinkId,
    pub token: Token,
    pub operation: Operation,
    /// The memory that it writes as it ends, each as an address and a length.
    into: Vec<(usize, usize)>,
}

#[derive(Default)]
pub struct Deck {
    pub links: BTreeMap<LinkId, Link>,
    last_link: LinkId,
    pub listener: u64,
    pub calls: Vec<Call>,
    pub output: Vec<Output>,
    /// Whether links answer busy.
    pub is_full: bool,
    news: [VecDeque<(LinkId, News)>; 3],
}

impl Deck {
    pub fn next_link(&self) -> LinkId {
        self.last_link + 1
    }

    pub fn add_link(&mut self, port: usize, news: News) -> LinkId {
        self.last_link += 1;
        self.links.insert(self.last_link, Link { port, is_up: false, is_ending: false, unplaced: 0 });
        self.tell(self.last_link, news);
        self.last_link
    }

    /// Queues an event, unless the plugins' contract rules it out.
    pub fn tell(&mut self, id: LinkId, news: News) {
        if matches!(news, News::Frame(..)) {
            let is_placing = |call: &Call| call.link == id && call.operation == Operation::FRAMES;
            self.calls.iter().position(is_placing).inspect(|&at| self.complete(at, Ok(0)));
        }
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.is_ending) else { return };
        match news {
            News::Up | News::Accepted(_) if std::mem::replace(&mut link.is_up, true) => return,
            News::Frame(..) if !link.is_up => return,
            News::Down => {
                link.is_ending = true;
                self.calls.retain(|call| call.link != id);
            }
            _ => {}
        }
        self.news[link.port].push_back((id, news));
    }

    pub fn complete(&mut self, at: usize, result: Result<u64>) {
        let call = self.calls.remove(at);
        for (address, length) in call.into {
            // SAFETY: the host lent the memory until this call ends.
            unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, length) };
        }
        self.tell(call.link, News::Completion(call.token, result));
    }

    fn usable(&mut self, link: LinkId) -> Result<&mut Deck> {
        let is_open = self.links.get(&link).is_some_and(|link| !link.is_ending);
        if is_open { Ok(self) } else { Err(Code::LinkDown.because("the link has ended")) }
    }

    fn post(&mut self, link: LinkId, token: Token, operation: Operation, into: &[Span]) -> Result<Posted> {
        let into = into.iter().filter(|span| span.length > 0);
        let into = into.map(|span| (span.address.expose_provenance(), span.length)).collect();
        self.usable(link)?.calls.push(Call { link, token, operation, into });
        Ok(Posted::Pending)
    }
}

struct TapeDomain(usize);

impl Domain for TapeDomain {
    type Port = TapePort;
    const LISTENS: bool = true;

    fn discover(_: &Values) -> Result<Vec<Device<TapeDomain>>> {
        let claim = |operation, flags, bandwidth| Capability {
            flags,
            max_size: 4096,
            max_list: 4,
            ..Capability::new(operation, 1000.0, 10.0, bandwidth)
        };
        let registered = |operation| claim(operation, Capability::REGISTERED, 10.0);
        let devices = [
            vec![claim(Operation::BULK, 0, 4.0), registered(Operation::PUT), registered(Operation::ATOMIC)],
            vec![claim(Operation::OFFER, 0, 8.0)],
            vec![registered(Operation::GET)],
        ];
        let device = |(at, others): (usize, Vec<Capability>)| {
            let frames = Capability { latency_ns: 1000.0 + at as f64, ..claim(Operation::FRAMES, 0, 0.1) };
            let mut device = Device::usable(format!("t{at}"), TapeDomain(at), [vec![frames], others].concat());
            device.flags = DeviceFlags::NETWORK | if at == RELAYED { DeviceFlags::RELAYED } else { Default::default() };
            device
        };
        Ok(devices.into_iter().enumerate().map(device).collect())
    }

    fn open_port(&self) -> Result<TapePort> {
        Ok(TapePort {
            deck: NEXT.with_borrow(Shared::clone),
            index: [self.0 as u8],
            room: Vec::new(),
            lent: Vec::new(),
        })
    }

    unsafe fn register(&self, _: Span, _: &Pointer, _: u32) -> Result<Registration> {
        Ok(Registration { handle: 1, key: Key::new(b"key").unwrap() })
    }
}

struct TapePort {
    deck: Shared,
    index: [u8; 1],
    room: Vec<u8>,
    lent: Vec<Vec<u8>>,
}

impl TapePort {
    fn start(&mut self, is_dialled: bool) -> Result<LinkId> {
        let (mut deck, port) = (self.deck.lock(), self.index[0].into());
        let number = deck.next_link();
        let link = deck.add_link(port, if port == RELAYED { News::Setup(vec![number as u8]) } else { News::Up });
        deck.output.extend((port != RELAYED).then_some(Output::Connect { port, link, is_dialled }));
        Ok(link)
    }
}

impl Port for TapePort {
    fn poll(&mut self, events: &mut Events<'_>, _: bool) {
        let mut deck = self.deck.lock();
        self.lent.clear();
        // One at a time, so that the host can place a frame's rest before the next.
        let Some((link, news)) = deck.news[usize::from(self.index[0])].pop_front() else { return };
        match news {
            News::Up => events.link_up(link),
            News::Accepted(listener) => events.accepted(link, listener, "127.0.0.1:1"),
            News::Setup(message) => events.setup(link, &message),
            News::Completion(token, result) => events.completion(token, result),
            News::Frame(head, data, unplaced) => {
                deck.links.entry(link).and_modify(|link| link.unplaced = unplaced as usize);
                // SAFETY: the data stays in `lent` until the next poll.
                unsafe { events.frame(link, head, Bytes::new(&data), unplaced.into()) };
                self.lent.push(data);
            }
            News::Down => {
                deck.links.remove(&link);
                events.link_down(link, &Code::LinkDown.because("the tape says so"));
            }
        }
    }

    fn arm(&mut self) -> Armed {
        Armed::Busy
    }
}

impl Transport for TapePort {
    fn address(&self) -> &[u8] {
        &self.index
    }

    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        if address == self.index { Ok(()) } else { Err(Code::Unreachable.because("it is another device")) }
    }

    fn connect(&mut self, _: &[u8]) -> Result<LinkId> {
        self.start(false)
    }

    fn setup(&mut self, link: Option<LinkId>, message: &[u8]) -> Result<LinkId> {
        let mut deck = self.deck.lock();
        let &[theirs] = message else { return Err(Code::Invalid.because("the set-up message is damaged")) };
        let link = link.unwrap_or_else(|| {
            let link = deck.add_link(RELAYED, News::Setup(vec![0]));
            deck.output.push(Output::Join { link, theirs: theirs.into() });
            link
        });
        deck.tell(link, News::Up);
        Ok(link)
    }

    fn listen(&mut self, listener: u64, address: SocketAddr) -> Result<SocketAddr> {
        self.deck.lock().listener = listener;
        Ok(address)
    }

    fn dial(&mut self, _: SocketAddr) -> Result<LinkId> {
        self.start(true)
    }

    fn close(&mut self, link: LinkId, _: bool) {
        let mut deck = self.deck.lock();
        deck.tell(link, News::Down);
        deck.output.push(Output::Close(link));
    }

    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>> {
        self.room.resize(wanted.min(4096), 0);
        Ok((!self.deck.lock().usable(link)?.is_full).then_some(&mut self.room))
    }

    fn commit(&mut self, link: LinkId, head: Head, length: usize, _: bool) -> Result<Posted> {
        self.deck.lock().output.push(Output::Frame(link, head, self.room[..length].into(), 0));
        Ok(Posted::Done)
    }

    unsafe fn send_bulk(
        &mut self,
        link: LinkId,
        head: Head,
        prefix: &[u8],
        body: &[Span],
        token: Token,
    ) -> Result<Posted> {
        let (mut deck, length) = (self.deck.lock(), body.iter().map(|span| span.length as u32).sum());
        deck.usable(link)?.output.push(Output::Frame(link, head, prefix.into(), length));
        deck.post(link, token, Operation::BULK, &[])
    }

    unsafe fn place(&mut self, link: LinkId, into: &[Span], token: Token) -> Result<()> {
        let mut deck = self.deck.lock();
        let mut left = deck.links.get(&link).map_or(0, |link| link.unplaced);
        let cut = |span: &Span| {
            let length = span.length.min(left);
            left -= length;
            Span { length, ..*span }
        };
        deck.post(link, token, Operation::FRAMES, &into.iter().map(cut).collect::<Vec<_>>()).map(drop)
    }

    unsafe fn offer(&mut self, link: LinkId, _: &[Span], _: &Class, token: Token) -> Result<Option<Key>> {
        self.deck.lock().post(link, token, Operation::OFFER, &[]).map(|_| Key::new(&token.to_le_bytes()))
    }

    unsafe fn fetch(&mut self, link: LinkId, ticket: &Key, into: &[Span], _: &Class, token: Token) -> Result<Posted> {
        let mut deck = self.deck.lock();
        let offer = ticket.as_bytes().try_into().map_err(|_| Code::Invalid.because("the ticket is damaged"))?;
        deck.output.push(Output::Fetch(Token::from_le_bytes(offer)));
        deck.post(link, token, Operation::GET, into)
    }

    fn recall(&mut self, _: LinkId, token: Token) -> Option<u64> {
        let mut deck = self.deck.lock();
        let at = deck.calls.iter().position(|call| call.token == token)?;
        if deck.calls[at].operation == Operation::FRAMES {
            deck.calls.remove(at);
            return Some(0);
        }
        let is_bulk = deck.calls[at].operation == Operation::BULK;
        deck.complete(at, if is_bulk { Ok(0) } else { Err(Code::Recalled.because("it was recalled")) });
        None
    }

    unsafe fn put(&mut self, link: LinkId, _: &[Piece], _: &Key, token: Token) -> Result<Posted> {
        self.deck.lock().post(link, token, Operation::PUT, &[])
    }

    unsafe fn get(&mut self, link: LinkId, pieces: &[Piece], _: &Key, token: Token) -> Result<Posted> {
        let span = |it: &Piece| Span { address: it.destination as *mut u8, length: it.length as usize };
        self.deck.lock().post(link, token, Operation::GET, &pieces.iter().map(span).collect::<Vec<_>>())
    }

    fn atomic(&mut self, link: LinkId, _: &Atomic, _: &Key, token: Token) -> Result<Posted> {
        self.deck.lock().post(link, token, Operation::ATOMIC, &[])
    }
}
