//! A completion queue.

use laneway_plugin_api::{Code, Result};
use laneway_verbs::Owned;
use laneway_verbs::sys::{ibv_cq, ibv_wc};

const BATCH: usize = 32;

pub struct Completions {
    pub queue: *mut ibv_cq,
    poll: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    notify: unsafe extern "C" fn(*mut ibv_cq, i32) -> i32,
    /// Verbs cannot peek, so arming keeps what it finds for the next poll.
    kept: Option<ibv_wc>,
    /// The queue will make an event, or has made one that is still in the channel.
    pub is_armed: bool,
    batch: [ibv_wc; BATCH],
}

impl Completions {
    /// # Safety
    /// `queue` outlives the result.
    pub unsafe fn new(queue: &Owned<ibv_cq>) -> Result<Completions> {
        let queue = queue.as_ptr();
        // SAFETY: a live queue has an open context.
        let operations = unsafe { (*(*queue).context).ops };
        let (poll, notify) = (operations.poll_cq.zip(operations.req_notify_cq))
            .ok_or_else(|| Code::Unsupported.because("the adapter's driver has no completion queues"))?;
        Ok(Completions { queue, poll, notify, kept: None, is_armed: false, batch: [ibv_wc::default(); BATCH] })
    }

    /// Takes at most `most` completions, and fewer only if there are no more.
    #[inline]
    pub fn take(&mut self, mut most: usize, mut each: impl FnMut(&ibv_wc)) {
        if let Some(kept) = self.kept.take_if(|_| most > 0) {
            each(&kept);
            most -= 1;
        }
        while most > 0 {
            let asked = most.min(BATCH);
            // SAFETY: the queue is live, and the batch has room. A queue that fails also raises an adapter event.
            let found = unsafe { (self.poll)(self.queue, asked as i32, self.batch.as_mut_ptr()) }.max(0) as usize;
            self.batch[..found].iter().for_each(&mut each);
            most = if found < asked { 0 } else { most - found };
        }
    }

    /// Asks for an event at the next completion, and says whether none is waiting.
    pub fn arm(&mut self) -> bool {
        // SAFETY: the queue is live.
        self.is_armed = self.is_armed || unsafe { (self.notify)(self.queue, 0) } == 0;
        let mut found = None;
        self.take(1, |completion| found = Some(*completion));
        self.kept = found;
        self.is_armed && self.kept.is_none()
    }
}
