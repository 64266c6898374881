//! Two workers on one tokio thread. Each has a driver, so the thread sleeps whenever there is nothing to do.

use std::error::Error;
use std::time::Duration;

use laneway::{Endpoint, Selector, Worker};
use tokio::io::{Interest, unix::AsyncFd};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Makes progress for the tasks that await a worker's requests. It returns only if it fails.
async fn drive(worker: &Worker) -> Result<()> {
    // SAFETY: the descriptor stays open for as long as the worker, which outlives this borrow of it.
    let descriptor = unsafe { AsyncFd::register_with_interest(worker.descriptor()?, Interest::READABLE) };
    let descriptor = descriptor.map_err(std::io::Error::from)?;
    let readable = async || descriptor.readable().await.map(|mut ready| ready.clear_ready());
    Err(worker.drive(readable).await.into())
}

/// Sends every message back, reversed.
async fn mirror(worker: &Worker) -> Result<()> {
    loop {
        let mut message = worker.receive(Selector::ANY, vec![0; 64]).await?;
        message.buffer.truncate(message.length);
        message.buffer.reverse();
        worker.endpoint(message.source).send(message.value, message.buffer).await?;
    }
}

async fn ask(mirror: Endpoint<'_>, tag: u64, word: &'static str) -> Result<String> {
    mirror.send(tag, word).await?;
    let answer = mirror.receive(tag, vec![0; word.len()]).timeout(Duration::from_secs(10)).await?;
    Ok(String::from_utf8(answer.buffer)?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut settings = laneway::Settings::load()?;
    settings.set("devices", "lo")?;
    let context = laneway::open_with(settings)?;
    let (client, server) = (context.worker()?, context.worker()?);
    let endpoint = client.connect(&server.address())?;

    let conversation = async {
        let answers = tokio::try_join!(ask(endpoint, 1, "stressed"), ask(endpoint, 2, "drawer"))?;
        println!("{answers:?}");
        assert_eq!(answers, ("desserts".into(), "reward".into()));
        endpoint.close().await?;
        Ok(())
    };
    tokio::select! {
        failed = drive(&client) => failed,
        failed = drive(&server) => failed,
        failed = mirror(&server) => failed,
        done = conversation => done,
    }
}
