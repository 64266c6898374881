//! The side that is visited. A visitor gets `perf`'s follower on one of this host's candidates, and nothing else.

use anyhow::{Context, Result, bail};

use super::Side;
use super::child::Task;
use super::link::{Event, Link, Message, Welcome};
use super::report::Check;
use crate::output;

/// Serves one run, and returns whether the visitor says that it passed.
pub fn serve(
    Side { options, inventory, .. }: Side,
    mut link: Link,
    conformance: &[(String, Vec<Check>)],
) -> Result<bool> {
    let plugins = inventory.candidates.iter().map(|it| it.name.clone()).collect();
    let findings = [&inventory.findings, conformance].concat();
    link.say(&Message::Welcome(Box::new(Welcome { host: inventory.host.clone(), plugins, findings })))?;
    while let Some(event) = link.next(None)? {
        match event {
            Event::Peer(Message::Start(plugin)) => {
                let candidate = inventory.candidates.iter().find(|it| it.name == plugin);
                let [_, seat] =
                    inventory.seats(candidate.context("the other side asks for a plugin that is not on offer")?);
                if options.listen.is_some() {
                    output::note(format_args!("{}: serving a trial", output::printable(&seat.plugin)));
                }
                link.start(&Task::Follow(seat))?;
            }
            Event::Peer(Message::Relay(line)) => link.tell_child(&line),
            Event::Peer(Message::Stop) => {
                link.kill();
                link.say(&Message::Stopped)?;
            }
            Event::Peer(Message::Leave { has_passed }) => return Ok(has_passed),
            Event::Peer(_) => break,
            Event::Child(line) => link.say(&Message::Relay(line))?,
            Event::ChildEnded(how) => link.say(&Message::Ended(how))?,
        }
    }
    bail!("the other side is out of step")
}
