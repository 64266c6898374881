//! The key that admits ranks from other hosts: the setting `shared_key`, or else one that is kept for the user.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use chacha20poly1305::ChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit};
use hmac_sha256::HMAC;
use laneway::Settings;
use rustix::fs::OFlags;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::random;
use crate::{Error, Result};

const FILE_NAME: &str = "group.key";
/// The bytes in a key's file: at least as many as in `shared_key`.
const LENGTHS: std::ops::RangeInclusive<usize> = 16..=4096;

/// What to do about two sides whose keys differ.
pub(super) const REMEDY: &str = "give every rank the same setting `shared_key`, or else give every host the same file \
                                 ~/.config/laneway/group.key, as a shared home folder does";

pub(super) struct Key(Vec<u8>);

/// Bytes that only a holder of the key can read or forge.
#[derive(Serialize, Deserialize)]
pub(super) struct Sealed {
    nonce: [u8; 12],
    bytes: Vec<u8>,
}

impl Key {
    pub fn load(settings: &Settings) -> Result<Key> {
        if let Some(key) = settings.shared_key() {
            return Ok(Key(key.into()));
        }
        let unusable = |why| {
            Error::invalid(format_args!(
                "ranks on different hosts need a key, and {why}, or give every rank the same setting `shared_key`"
            ))
        };
        let folder = Settings::user_folder().ok_or_else(|| unusable("there is no config folder; set HOME".into()))?;
        keep_in(folder).map(Key).map_err(unusable)
    }

    /// Shows that whoever made `request` holds the key.
    pub fn prove(&self, request: &[u8]) -> [u8; 32] {
        self.mac(b"laneway join proof", request).finalize()
    }

    pub fn verify(&self, request: &[u8], proof: &[u8; 32]) -> bool {
        self.mac(b"laneway join proof", request).finalize_verify(proof)
    }

    /// The result opens only as the answer to `request`, so a recorded one is of no use.
    pub fn seal(&self, request: &[u8], answer: &[u8]) -> Result<Sealed> {
        let nonce = random()?;
        Ok(Sealed { nonce, bytes: self.cipher(request).encrypt(&nonce.into(), answer).map_err(Error::invalid)? })
    }

    pub fn open(&self, request: &[u8], sealed: &Sealed) -> Option<Vec<u8>> {
        self.cipher(request).decrypt(&sealed.nonce.into(), &sealed.bytes[..]).ok()
    }

    fn cipher(&self, request: &[u8]) -> ChaCha20Poly1305 {
        ChaCha20Poly1305::new(&self.mac(b"laneway join seal", request).finalize().into())
    }

    fn mac(&self, purpose: &[u8], request: &[u8]) -> HMAC {
        let mut mac = HMAC::new(&self.0);
        mac.update(purpose);
        mac.update(request);
        mac
    }
}

/// Reads the key in `folder`, which it makes if there is none. Fails with the cause and a remedy.
fn keep_in(folder: PathBuf) -> Result<Vec<u8>, String> {
    let path = folder.join(FILE_NAME);
    // Should it be a pipe, opening it does not wait.
    let open = || File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(&path);
    let file = match open() {
        // If another rank has made it first, that one counts.
        Err(cause) if cause.kind() == ErrorKind::NotFound => match make(&folder, &path) {
            Ok(()) => open(),
            Err(cause) => open().map_err(|_| cause),
        },
        opened => opened,
    };
    let failed = |cause| format!("{path:?} cannot be made or read: {cause}; set XDG_CONFIG_HOME to a shared folder");
    let file = file.map_err(failed)?;
    let about = file.metadata().map_err(failed)?;
    if about.uid() != geteuid().as_raw() || !about.is_file() {
        return Err(format!("{path:?} is not a file of this user's; remove it"));
    }
    if about.mode() & 0o077 != 0 {
        return Err(format!("{path:?} is open to other users; remove it to get a new one, run `chmod 600` on it"));
    }
    let mut text = Vec::new();
    file.take(*LENGTHS.end() as u64 + 1).read_to_end(&mut text).map_err(failed)?;
    let key = Some(text.trim_ascii()).filter(|key| LENGTHS.contains(&key.len()));
    key.map(Vec::from).ok_or_else(|| format!("{path:?} does not hold {LENGTHS:?} bytes; remove it to get a new one"))
}

/// The file appears whole or not at all, and never replaces another, on NFS too. Only its owner can read it.
fn make(folder: &Path, path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let digits = random::<32>().map_err(io::Error::other)?.map(|byte| format!("{byte:02x}")).concat();
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(format!("{digits}\n").as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn ranks_that_race_to_make_the_key_get_the_same_and_leave_one_private_file() {
        for _ in 0..10 {
            let (home, start) = (tempfile::tempdir().unwrap(), Barrier::new(16));
            let folder = home.path().join("config/laneway");
            let keys = std::thread::scope(|scope| {
                let racers = [(); 16].map(|()| scope.spawn(|| (start.wait(), keep_in(folder.clone()).unwrap()).1));
                racers.map(|racer| racer.join().unwrap())
            });
            assert!(keys.iter().all(|key| key.len() == 64 && *key == keys[0]));
            let modes = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().mode() & 0o777);
            assert_eq!(modes.collect::<Vec<_>>(), [0o600]);
        }
    }

    #[test]
    fn a_file_that_is_open_to_others_or_too_short_is_refused_with_the_remedy() {
        let folder = tempfile::tempdir().unwrap();
        for (text, mode, remedy) in [("a key that is long enough", 0o640, "chmod 600"), ("short", 0o600, "remove it")] {
            fs::write(folder.path().join(FILE_NAME), text).unwrap();
            fs::set_permissions(folder.path().join(FILE_NAME), PermissionsExt::from_mode(mode)).unwrap();
            assert!(keep_in(folder.path().into()).unwrap_err().contains(remedy));
        }
    }

    #[test]
    fn a_proof_and_a_sealed_answer_serve_only_their_own_key_and_request() {
        let (key, other) = (Key(b"one".into()), Key(b"another".into()));
        let (proof, sealed) = (key.prove(b"request"), key.seal(b"request", b"secret").unwrap());
        assert!(key.verify(b"request", &proof) && !key.verify(b"later", &proof) && !other.verify(b"request", &proof));
        assert_eq!(key.open(b"request", &sealed).unwrap(), b"secret");
        assert!(key.open(b"later", &sealed).is_none() && other.open(b"request", &sealed).is_none());
    }
}
