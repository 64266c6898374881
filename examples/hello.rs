//! Two workers, each on its own thread, exchange a greeting. Between processes, only the address travels differently.

use std::thread;

const GREETING: u64 = 1;
const REPLY: u64 = 2;

fn main() -> laneway::Result<()> {
    let context = laneway::open()?;
    let server = context.worker()?;
    let address = server.address();

    let serving = thread::spawn(move || -> laneway::Result<()> {
        let greeting = server.receive(GREETING, vec![0; 64]).wait()?;
        let name = String::from_utf8_lossy(&greeting.buffer[..greeting.length]);
        server.endpoint(greeting.source).send(REPLY, format!("Hello, {name}!")).wait()?;
        server.close()
    });

    let client = context.worker()?;
    let endpoint = client.connect(&address)?;
    endpoint.send(GREETING, "world").wait()?;
    let route = endpoint.route(5)?;

    let reply = endpoint.receive(REPLY, vec![0; 64]).wait()?;
    println!("{} (by {route})", String::from_utf8_lossy(&reply.buffer[..reply.length]));

    endpoint.close().wait()?;
    serving.join().expect("the server panicked")
}
