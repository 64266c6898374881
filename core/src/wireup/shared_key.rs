//! A dialler and a listener proving to each other that they hold the shared key, before either says who it is.
//!
//! The dialler proves it first, so that a listener gives unknown peers nothing to try guesses against.

use hmac_sha256::HMAC;

use super::Wiring;
use crate::error::printable;
use crate::key::LinkKey;
use crate::wire::{self, Kind, Nonce, Proof, Reject};

const DIALLER: &str = "laneway dialler";
const LISTENER: &str = "laneway listener";

/// How far a link's two ends have come.
pub(super) enum Proving {
    /// The dialler has sent this nonce.
    Begun(Nonce),
    /// Both nonces are known, the dialler's first, and the other side's proof is awaited.
    Challenged([Nonce; 2]),
    Proven,
}

fn mac(key: &[u8], role: &str, nonces: &[Nonce; 2]) -> HMAC {
    let mut mac = HMAC::new(key);
    mac.update(role);
    mac.update(nonces.as_flattened());
    mac
}

fn nonce() -> Result<Nonce, String> {
    let word = || crate::secret().map(u128::from).map_err(|error| error.to_string());
    Ok((word()? << 64 | word()?).to_le_bytes())
}

impl Wiring<'_> {
    /// Starts the proof on a link that has just come up, if that was dialled with a key. Says whether it was.
    pub(super) fn begin_proof(&mut self, link: LinkKey) -> bool {
        let is_dialled = self.attempt(self.link(link).endpoint).is_some_and(|attempt| attempt.dialled == link);
        if !is_dialled || self.state.context.settings().shared_key().is_none() {
            return false;
        }
        match nonce() {
            Ok(ours) => self.go_on_proving(link, Proving::Begun(ours), &Proof::Nonce(ours)),
            Err(reason) => self.abort(link, &reason),
        }
        true
    }

    fn go_on_proving(&mut self, link: LinkKey, proving: Proving, proof: &Proof) {
        self.handshake(link).proving = Some(Box::new(proving));
        self.send(link, Kind::PROOF, proof);
    }

    pub(super) fn on_proof(&mut self, link: LinkKey, word: u64, prefix: &[u8]) {
        match self.take_proof(link, word, prefix) {
            Ok(()) => {}
            Err(reason) if self.link(link).opened_here => self.abort(link, &reason),
            Err(reason) => self.turn_away(link, &Reject::Never(reason)),
        }
    }

    fn take_proof(&mut self, link: LinkKey, word: u64, prefix: &[u8]) -> Result<(), String> {
        let proof = super::handshake::read(word, prefix, |_| true)?;
        let (context, is_dialler, it) = (self.state.context.clone(), self.link(link).opened_here, self.handshake(link));
        let has_listener = is_dialler || it.listener.is_some();
        let key = context.settings().shared_key().filter(|_| has_listener);
        let key = key.ok_or("the listener has no `shared_key`; give it this side's, or dial with none")?;
        match (it.proving.take().map(|proving| *proving), proof) {
            (None, Proof::Nonce(theirs)) => {
                let ours = nonce()?;
                self.go_on_proving(link, Proving::Challenged([theirs, ours]), &Proof::Nonce(ours));
            }
            (Some(Proving::Begun(ours)), Proof::Nonce(theirs)) => {
                let proof = Proof::Mac(mac(key, DIALLER, &[ours, theirs]).finalize());
                self.go_on_proving(link, Proving::Challenged([ours, theirs]), &proof);
            }
            (Some(Proving::Challenged(nonces)), Proof::Mac(theirs)) => {
                if !mac(key, if is_dialler { LISTENER } else { DIALLER }, &nonces).finalize_verify(&theirs) {
                    return Err("its `shared_key` differs from this side's".into());
                }
                if is_dialler {
                    self.say_hello(link);
                } else {
                    self.go_on_proving(link, Proving::Proven, &Proof::Mac(mac(key, LISTENER, &nonces).finalize()));
                }
            }
            _ => return Err("the proof of `shared_key` is out of order".into()),
        }
        if !is_dialler {
            self.await_sign(link);
        }
        Ok(())
    }

    /// A listener that has proven nothing can only say why it will not.
    pub(super) fn on_refusal_of_proof(&mut self, link: LinkKey, prefix: &[u8]) {
        match wire::decode(prefix) {
            Ok((Reject::Never(reason), _)) => self.abort(link, &printable(reason)),
            _ => self.abort(link, "the listener did not prove that it holds `shared_key`"),
        }
    }

    /// Whether a hello to a listener may go on.
    pub(super) fn check_key(&mut self, link: LinkKey) -> Result<(), Reject> {
        if self.state.context.settings().shared_key().is_none()
            || matches!(self.handshake(link).proving.as_deref(), Some(Proving::Proven))
        {
            return Ok(());
        }
        Err(Reject::Never(
            "the listener admits only holders of its key; give this side the setting `shared_key`".into(),
        ))
    }
}
