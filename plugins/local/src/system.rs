//! Small services of the kernel, and words for peers.

use std::fmt::Display;
use std::sync::OnceLock;

use laneway_plugin_api::{Code, Error, Result};
use rustix::io::{Errno, retry_on_intr};
use rustix::rand::{GetRandomFlags, getrandom};

/// The error for a system call that failed while `doing` something.
#[cold]
pub fn failed(doing: &str, errno: Errno) -> Error {
    failure(Code::Failed, doing, errno)
}

/// The same, of the kind `code` unless the system has run out of something.
#[cold]
pub fn failure(code: Code, doing: impl Display, errno: Errno) -> Error {
    match errno {
        Errno::MFILE => Code::Exhausted
            .because(format!("cannot {doing}: {errno}; the process is out of descriptors; raise `ulimit -n`")),
        Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC => Code::Exhausted.while_doing(doing, errno),
        _ => code.while_doing(doing, errno),
    }
}

/// The error number of a call through `libc` that has just failed.
pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// An unguessable number.
pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|errno| failed("get random bytes", errno))?;
    Ok(u64::from_le_bytes(bytes))
}

/// Ties some words to a secret, so that a mistake in any of them shows.
pub fn mix<const N: usize>(secret: u64, words: [u64; N]) -> u64 {
    words.into_iter().fold(secret, |sum, word| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

/// A number for this boot of this host, or zero if `/proc` does not tell.
pub fn boot() -> u64 {
    static BOOT: OnceLock<u64> = OnceLock::new();
    let read = || {
        let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let id = u128::from_str_radix(&text.trim().replace('-', ""), 16).ok()?;
        Some(*BOOT.get_or_init(|| (id >> 64) as u64 ^ id as u64))
    };
    BOOT.get().copied().or_else(read).unwrap_or(0)
}

/// A number for this thread's network namespace, or zero if `/proc` does not tell.
pub fn network_namespace() -> u64 {
    rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |about| about.st_ino)
}

/// Lays words out for a peer.
pub fn encode(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Reads exactly `N` words from a peer.
pub fn decode<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let (words, []) = bytes.as_chunks() else { return None };
    <[[u8; 8]; N]>::try_from(words).ok().map(|words| words.map(u64::from_le_bytes))
}
