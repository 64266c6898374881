//! The three ways in which safe Rust starts an operation and waits for it.

use laneway::{Handle, Outcome, Pending, Request, Source, Worker};

use crate::work::{Partner, Post};

pub trait Way {
    type Posted<B: Source + Send + 'static>;

    /// Starts an operation on the message with this number.
    fn start<B: Source + Send + 'static>(&self, post: impl Post<B>, message: u64, buffer: B) -> Self::Posted<B>;
    async fn finish<B: Source + Send + 'static>(&self, posted: Self::Posted<B>) -> Outcome<B>;
    /// Lets handlers run.
    fn idle(&self);
}

/// On the worker's thread, by `wait` or else by `.await`.
pub struct Direct<'w, const AWAITS: bool>(pub &'w Worker, pub &'static Partner);

impl<'w, const AWAITS: bool> Way for Direct<'w, AWAITS> {
    type Posted<B: Source + Send + 'static> = Request<'w, B>;

    fn start<B: Source + Send + 'static>(&self, post: impl Post<B>, message: u64, buffer: B) -> Request<'w, B> {
        post(self.0, self.1, message, buffer)
    }

    async fn finish<B: Source + Send + 'static>(&self, request: Request<'w, B>) -> Outcome<B> {
        if AWAITS { request.await } else { request.wait() }
    }

    fn idle(&self) {
        self.0.progress();
    }
}

/// From another thread.
pub struct Remote(pub Handle, pub &'static Partner);

impl Way for Remote {
    type Posted<B: Source + Send + 'static> = Pending<B>;

    fn start<B: Source + Send + 'static>(&self, post: impl Post<B>, message: u64, buffer: B) -> Pending<B> {
        let partner = self.1;
        self.0.post(buffer, move |worker, buffer| post(worker, partner, message, buffer))
    }

    async fn finish<B: Source + Send + 'static>(&self, pending: Pending<B>) -> Outcome<B> {
        pending.wait()
    }

    fn idle(&self) {
        std::hint::spin_loop();
    }
}
