//! Reductions whose operands are granted memory. They are mapped and held like an access's.

use laneway_gpu::{Path, Work};
use laneway_plugin_api::{Class, Code, Combination, Operand, Piece, Posted, Result, Token};

use super::{Accesses, Attachment, Request, Way};

impl Accesses {
    /// # Safety
    /// As for [`Transport::combine`](laneway_plugin_api::Transport::combine).
    pub unsafe fn combine(
        &mut self,
        work: &Combination,
        operands: &[Operand],
        local: &Class,
        token: Token,
    ) -> Result<Posted> {
        let length = work.count.saturating_mul(work.width.into());
        let piece = |it: &Operand| Piece { source: it.offset, destination: 0, length, registration: it.attachment };
        let gpu = self.driver.gpu(local.device)?;
        let request = Request { token, is_put: false, gpu, host_way: None, combination: Some(*work) };
        // SAFETY: the caller vouches for the attachments.
        unsafe { self.start(request, &Vec::from_iter(operands.iter().map(piece))) }
    }

    /// Gives it to its GPU's reducer, unless some of its memory has yet to be fetched.
    ///
    /// # Safety
    /// The attachments stay valid until it is reported.
    pub(super) unsafe fn enqueue_combination(
        &mut self,
        request: Request,
        work: Combination,
        operands: &[Piece],
    ) -> Result<bool> {
        let (mut access, mut addresses) = (self.spare.pop().unwrap_or_default(), Vec::with_capacity(operands.len()));
        for (at, &Piece { source: offset, length, registration, .. }) in (0..).zip(operands) {
            // SAFETY: the caller vouches for the attachment.
            let (attachment, is_put) = (unsafe { Attachment::named(registration) }, at >= work.inputs);
            attachment.pass.check(is_put, offset, length)?;
            let Some(window) = self.open(attachment, Request { is_put, ..request }, &mut access)? else {
                return Ok(false);
            };
            let whole =
                Piece { source: window.address, destination: window.address, length: window.length, registration };
            if window.way == Way::Peer && self.driver.path_to_peers(request.gpu, &[whole]) != Path::Mapped {
                return Err(Code::RefusedClasses.because("no kernel of this GPU reaches the other's memory"));
            }
            addresses.push(window.address + offset);
        }
        let checked = Work::new(work, &addresses)?;
        if work.count == 0 {
            self.ended.push_back((request.token, Ok(())));
            return Ok(true);
        }
        access.token = request.token;
        // SAFETY: the access keeps all the memory granted, and mapped for this GPU.
        unsafe { self.reducers.push(request.gpu, vec![checked], access) }.map(|()| true)
    }
}
