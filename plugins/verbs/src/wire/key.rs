//! The key to a registration.

use laneway_plugin_api::{Code, Key, Result};

use super::{VERSION, parse, remote_bytes};
use crate::Remote;

/// What a key opens. An access that the adapter denies ends its link, so the initiator checks this first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub start: Remote,
    pub length: u64,
    /// The rights, as in [`Registration`](laneway_plugin_api::Registration).
    pub access: u8,
    /// For GPU memory, a remote key with which its first byte can be read.
    pub gpu_key: Option<u32>,
}

impl Window {
    pub fn to_key(self) -> Key {
        let (lead, gpu_key) = ([VERSION, self.access, self.gpu_key.is_some().into()], self.gpu_key.unwrap_or(0));
        let bytes = [&lead[..], &remote_bytes(self.start), &self.length.to_le_bytes(), &gpu_key.to_le_bytes()].concat();
        Key::new(&bytes).unwrap_or(Key::EMPTY)
    }

    pub fn parse(key: &Key) -> Result<Window> {
        parse("key", key.as_bytes(), |from| {
            let ([access, is_on_gpu], start) = (from.bytes()?, from.remote()?);
            let (length, gpu_key) = (u64::from_le_bytes(from.bytes()?), u32::from_le_bytes(from.bytes()?));
            Some(Window { access, start, length, gpu_key: (is_on_gpu != 0).then_some(gpu_key) })
        })
    }

    /// The place of `length` bytes at `address`, if the window opens them with this right.
    pub fn open(&self, address: u64, length: u64, right: u32) -> Result<Remote> {
        let end = address.checked_sub(self.start.address).and_then(|offset| offset.checked_add(length));
        if u32::from(self.access) & right == 0 {
            Err(Code::Denied.because("the key does not grant this kind of access"))
        } else if end.is_none_or(|end| end > self.length) {
            Err(Code::Denied.because("the access goes beyond the memory that the key opens"))
        } else {
            Ok(Remote { address, ..self.start })
        }
    }
}

#[cfg(test)]
mod tests {
    use laneway_plugin_api::Registration;

    use super::*;

    #[test]
    fn a_key_opens_only_its_bytes_with_its_rights() {
        let window = Window {
            start: Remote { address: 100, key: 1 },
            length: 50,
            access: Registration::READ as u8,
            gpu_key: None,
        };
        let window = Window::parse(&window.to_key()).unwrap();
        assert_eq!(window.open(120, 30, Registration::READ).unwrap().address, 120);
        assert!(window.open(120, 30, Registration::WRITE).is_err());
        for (address, length) in [(99, 1), (120, 31), (120, u64::MAX), (u64::MAX, 2)] {
            assert_eq!(window.open(address, length, Registration::READ).unwrap_err().code(), Code::Denied);
        }
    }
}
