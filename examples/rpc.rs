//! An RPC server on a listener. A call is an active message, whose header holds the tag that its answer will carry.

use std::error::Error;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use laneway::{Endpoint, Message, Worker};

const SHOUT: u32 = 1;
const PATIENCE: Duration = Duration::from_secs(10);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Fetches the argument, which waits at the caller if it is large, and answers with it in upper case.
fn shout(_: &Worker, call: Message) {
    let Ok(tag) = call.header().try_into().map(u64::from_le_bytes) else { return };
    let (caller, argument) = (call.source().id(), vec![0; call.length()]);
    call.receive(argument).then(move |worker, received| match received {
        Ok(text) => worker.endpoint(caller).send(tag, text.buffer.to_ascii_uppercase()).detach(),
        Err(why) => eprintln!("a call was lost: {why}"),
    });
}

/// Serves one client until it leaves.
fn serve(worker: Worker, announce: mpsc::Sender<String>) -> Result<()> {
    worker.set_handler(SHOUT, shout);
    let listener = worker.listen("127.0.0.1:0")?;
    announce.send(listener.address().to_string())?;

    let incoming = listener.wait()?;
    println!("{} calls from {}", String::from_utf8_lossy(incoming.private_data()), incoming.peer());
    let client = incoming.accept(&[])?;
    while client.error().is_none() {
        worker.wait(None);
    }
    Ok(())
}

fn call(server: Endpoint, tag: u64, text: String) -> Result<String> {
    let answer = server.receive(tag, vec![0; text.len()]).timeout(PATIENCE);
    server.send_active(SHOUT, &tag.to_le_bytes(), text).timeout(PATIENCE).wait()?;
    Ok(String::from_utf8(answer.wait()?.buffer)?)
}

fn main() -> Result<()> {
    let mut settings = laneway::Settings::load()?;
    settings.set("devices", "lo")?;
    let context = laneway::open_with(settings)?;

    let (worker, (announce, address)) = (context.worker()?, mpsc::channel());
    let serving = thread::spawn(|| serve(worker, announce));

    let client = context.worker()?;
    let server = client.dial(&address.recv()?, b"the example")?;
    for (tag, repeats) in [(1, 1), (2, 1_000_000)] {
        let answer = call(server, tag, "hello".repeat(repeats))?;
        assert!(answer == "HELLO".repeat(repeats), "the answer is wrong");
        println!("{} bytes came back by {}", answer.len(), server.route(answer.len() as u64)?);
    }
    server.close().wait()?;
    serving.join().expect("the server panicked")
}
