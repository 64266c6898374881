//! The reductions of one GPU.

use std::collections::VecDeque;
use std::time::Instant;

use laneway_cuda::{Gpu, Reducer};
use laneway_plugin_api::{Events, Reduction, Result, Token};

use crate::batch::Batch;

pub struct Reductions {
    pub gpu: u32,
    reducer: Reducer,
    /// Those that wait for the kernel to be loaded, each with the time of its posting.
    waiting: VecDeque<(Vec<Reduction>, Token, Instant)>,
    running: VecDeque<Batch>,
}

impl Reductions {
    pub fn new(gpu: &'static Gpu) -> Result<Reductions> {
        let (waiting, running) = Default::default();
        Ok(Reductions { gpu: gpu.ordinal(), reducer: Reducer::new(gpu)?, waiting, running })
    }

    /// # Safety
    /// As for [`Reducer::reduce`].
    pub unsafe fn push(&mut self, work: &[Reduction], token: Token) {
        self.waiting.push_back((work.to_vec(), token, Instant::now()));
        self.start();
    }

    fn start(&mut self) {
        while let Some((work, token, _)) = self.waiting.front()
            // SAFETY: `push` was promised what this needs.
            && let Some(end) = unsafe { self.reducer.reduce(work) }.transpose()
        {
            self.running.push_back(Batch::new(end, vec![*token]));
            self.waiting.pop_front();
        }
    }

    pub fn poll(&mut self, events: &mut Events<'_>) {
        self.start();
        Batch::report_in_order(&mut self.running, events);
    }

    /// The batch that ends next.
    pub fn oldest(&self) -> Option<&Batch> {
        self.running.front()
    }

    /// Since when any has waited for the kernel.
    pub fn waiting(&self) -> Option<Instant> {
        self.waiting.front().map(|&(_, _, since)| since)
    }
}
