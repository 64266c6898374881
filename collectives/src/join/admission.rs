//! Who gets an invitation: the same user on this host, and the holders of the job's key.
//!
//! Accepting a dial would give the caller rank 0's address. So rank 0 rejects each, with its answer as private data,
//! and keeps nothing for a caller. Only the job can read an invitation or make one, so it also proves who rank 0 is.

use laneway::{Incoming, Settings};
use serde::{Deserialize, Serialize};

use super::key::{Key, REMEDY, Sealed};
use super::local::{self, Delivery};
use super::{Invitation, MAGIC, encode};
use crate::Result;

/// The refusal of a caller from another launch.
pub(super) const OTHER_JOB: &str = "another job meets at this address; set `join_address` to a free one";

/// It follows the magic in a dial's private data.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    /// Tells apart two launches that were given the same port.
    pub job: u64,
    pub nonce: [u8; 32],
    /// Given once rank 0 has asked for it, since ranks on one host need no key.
    pub proof: Option<[u8; 32]>,
}

impl Request {
    /// What a proof, a sealed answer and a local socket are bound to.
    pub fn subject(&self) -> Vec<u8> {
        [&self.job.to_le_bytes()[..], &self.nonce].concat()
    }
}

/// It follows the magic in a rejection's private data. A refusal is plain text instead.
#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// The invitation is in the caller's local socket.
    Delivered,
    /// Ask again, with a proof.
    Prove,
    /// Ask again, with a new nonce.
    Again,
    Sealed(Sealed),
}

pub(super) struct Admission<'s> {
    settings: &'s Settings,
    job: u64,
    port: u16,
    invitation: Vec<u8>,
    /// Loaded on first need.
    key: Option<Result<Key>>,
    /// The latest, since it may tell why a rank is absent.
    refusal: Option<String>,
}

impl<'s> Admission<'s> {
    pub fn new(settings: &'s Settings, job: u64, port: u16, invitation: &Invitation) -> Result<Admission<'s>> {
        Ok(Admission { settings, job, port, invitation: encode(invitation)?, key: None, refusal: None })
    }

    /// A stranger is turned away, and does the others no harm.
    pub fn answer(&mut self, incoming: Incoming) {
        let request = match read(incoming.private_data()) {
            Ok(request) => request,
            Err(why) => return drop(incoming.reject(why.as_bytes())),
        };
        let caller = incoming.peer().to_owned();
        let outcome = match self.decide(&request).and_then(|answer| encode(&answer).map_err(|it| it.to_string())) {
            Ok(answer) => incoming
                .reject(&[&MAGIC[..], &answer].concat())
                .map_err(|cause| format!("rank 0's address is too long: {cause}; name fewer `devices`")),
            Err(why) => (incoming.reject(why.as_bytes()), Err(why)).1,
        };
        if let Err(why) = outcome {
            let refusal = format!("a caller from {caller} was refused: {why}");
            if self.refusal.is_none() {
                laneway::log!(warn, "as a group forms, {refusal}");
            }
            self.refusal = Some(refusal);
        }
    }

    /// What may have kept a rank out.
    pub fn advice(&self) -> Option<&str> {
        // The listener itself refuses those, and says nothing.
        let keyless = self.settings.shared_key().map(|_| "a rank is refused unless it has the same `shared_key`");
        self.refusal.as_deref().or(keyless)
    }

    fn decide(&mut self, request: &Request) -> Result<Answer, String> {
        if request.job != self.job {
            return Err(OTHER_JOB.into());
        }
        let subject = request.subject();
        let Some(proof) = &request.proof else {
            return match local::deliver(&subject, self.port, &self.invitation) {
                Delivery::Done => Ok(Answer::Delivered),
                Delivery::Busy => Ok(Answer::Again),
                Delivery::OtherUser if self.settings.shared_key().is_none() => Err("rank 0 runs as another user; run \
                    the job as one user, or give every rank the same setting `shared_key`, or if that is another \
                    job, set `join_address` to a free one"
                    .into()),
                Delivery::OtherUser | Delivery::Elsewhere => Ok(Answer::Prove),
            };
        };
        let key = self.key.get_or_insert_with(|| Key::load(self.settings));
        let key = key.as_ref().map_err(|cause| format!("at rank 0, {cause}"))?;
        if !key.verify(&subject, proof) {
            return Err(format!("rank 0 has another key; {REMEDY}"));
        }
        key.seal(&subject, &self.invitation).map(Answer::Sealed).map_err(|cause| cause.to_string())
    }
}

fn read(bytes: &[u8]) -> Result<Request, String> {
    let ([magic @ .., ours], stranger) = (MAGIC, || "this address is for the ranks of a group".to_string());
    let (theirs, body) = bytes.strip_prefix(&magic).and_then(<[u8]>::split_first).ok_or_else(stranger)?;
    if *theirs != ours {
        return Err(format!("rank 0 has version {ours} of the collectives' protocol, and this rank version {theirs}"));
    }
    postcard::from_bytes(body).map_err(|_| stranger())
}
