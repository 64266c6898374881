//! A one-sided key-value store. The server only lends its memory; the clients do the rest with atomics, puts and gets.
//!
//! The store is a hash table whose entries are written once. A slot holds a key, the value's length plus one, and the
//! value. Keys are not zero.

use std::thread;

use laneway::{Access, AtomicOp, Endpoint, RemoteRegion, Result};

const SLOTS: u64 = 256;
const LENGTH: u64 = 8;
const VALUE: u64 = 16;
const SLOT: u64 = 64;

struct Store<'w> {
    server: Endpoint<'w>,
    table: RemoteRegion,
}

impl Store<'_> {
    /// The offsets of the slots where a key may be, in the order to try them.
    fn slots(key: u64) -> impl Iterator<Item = u64> {
        (0..SLOTS).map(move |step| (key % SLOTS + step) % SLOTS * SLOT)
    }

    fn fetch(&self, offset: u64, operation: AtomicOp<u64>) -> Result<u64> {
        Ok(self.server.fetch_atomic(&self.table, offset, operation).wait()?.value)
    }

    /// Says whether the key was new, and there was room for it.
    fn insert(&self, key: u64, value: String) -> Result<bool> {
        let length = value.len() as u64;
        assert!(key != 0 && VALUE + length <= SLOT);
        for slot in Store::slots(key) {
            match self.fetch(slot, AtomicOp::CompareSwap { expected: 0, new: key })? {
                0 => {
                    // The fence keeps a reader from seeing the length before the value.
                    self.server.put(&self.table, slot + VALUE, value).detach();
                    self.server.fence()?;
                    self.server.atomic(&self.table, slot + LENGTH, AtomicOp::Swap(length + 1)).detach();
                    self.server.flush().wait()?;
                    return Ok(true);
                }
                owner if owner == key => break,
                _ => {}
            }
        }
        Ok(false)
    }

    fn get(&self, key: u64) -> Result<Option<Vec<u8>>> {
        for slot in Store::slots(key) {
            match self.fetch(slot, AtomicOp::Or(0))? {
                0 => break,
                owner if owner == key => {
                    let Some(length) = self.fetch(slot + LENGTH, AtomicOp::Or(0))?.checked_sub(1) else { break };
                    let value = self.server.get(&self.table, slot + VALUE, vec![0; length as usize]).wait()?;
                    return Ok(Some(value.buffer));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}

/// Races the other clients to insert the same keys, and returns how many it won.
fn client(context: &laneway::Context, server: &laneway::Address, key: &[u8]) -> Result<usize> {
    let worker = context.worker()?;
    let store = Store { server: worker.connect(server)?, table: context.open_remote(key)? };
    let mut won = 0;
    for number in 1..=100 {
        if store.insert(number * number, format!("{number} squared"))? {
            assert_eq!(store.get(number * number)?, Some(format!("{number} squared").into_bytes()));
            won += 1;
        }
    }
    assert_eq!(store.get(2)?, None);
    Ok(won)
}

fn main() -> Result<()> {
    let mut settings = laneway::Settings::load()?;
    settings.set("devices", "lo")?;
    let context = laneway::open_with(settings)?;
    let (server, table) = (context.worker()?, context.allocate((SLOTS * SLOT) as usize, Access::ALL)?);
    let (address, key) = (server.address(), table.key());

    let won = thread::scope(|scope| {
        let clients = [(); 3].map(|()| scope.spawn(|| client(&context, &address, &key)));
        // Clients on this host map the table. The server makes progress only for those that cannot.
        while !clients.iter().all(|client| client.is_finished()) {
            server.wait(Some(std::time::Duration::from_millis(10)));
        }
        clients.into_iter().map(|client| client.join().expect("a client panicked")).collect::<Result<Vec<_>>>()
    })?;
    println!("the clients inserted {won:?} keys");
    assert_eq!(won.iter().sum::<usize>(), 100);
    Ok(())
}
