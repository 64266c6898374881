//! The wrapping of what users carry between processes themselves: addresses and keys.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Three bytes of magic, a version, the body's length in 16 bits, the body, and a 32-bit checksum of all that.
pub(crate) struct Seal {
    pub what: &'static str,
    pub magic: [u8; 3],
    pub version: u8,
}

const LEAD: usize = 6;
const CHECKSUM: usize = 4;

impl Seal {
    /// The most bytes that anything sealed has.
    pub const LONGEST: usize = LEAD + u16::MAX as usize + CHECKSUM;

    pub fn wrap(&self, value: &impl Serialize) -> Vec<u8> {
        let body = super::encode(value);
        let mut bytes = [&self.magic[..], &[self.version], &(body.len() as u16).to_le_bytes(), &body].concat();
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub fn open<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        let Some(&[a, b, c, version, low, high]) = bytes.first_chunk::<LEAD>() else {
            return Err(self.damaged(&format!("it is cut short, at {} bytes", bytes.len())));
        };
        if [a, b, c] != self.magic {
            return Err(self.damaged("it does not begin like one"));
        }
        if version != self.version {
            let Seal { what, version: ours, .. } = self;
            let text = format!(
                "the {what} has version {version}, and this Laneway reads version {ours}; upgrade all processes of the job together"
            );
            return Err(Error::Malformed(text.into()));
        }
        let end = LEAD + usize::from(u16::from_le_bytes([low, high]));
        let Some(sum) = bytes.get(end..end + CHECKSUM) else {
            return Err(self.damaged(&format!("it is cut short, at {} of {} bytes", bytes.len(), end + CHECKSUM)));
        };
        if sum != checksum(&bytes[..end]) {
            return Err(self.damaged("its checksum is wrong"));
        }
        super::decode(&bytes[LEAD..end]).map(|(value, _)| value).map_err(|_| self.damaged("its fields make no sense"))
    }

    pub fn damaged(&self, how: &str) -> Error {
        Error::Malformed(format!("the {} is damaged: {how}", self.what).into())
    }
}

/// FNV-1a.
fn checksum(bytes: &[u8]) -> [u8; CHECKSUM] {
    bytes.iter().fold(0x811c_9dc5_u32, |sum, &byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193)).to_le_bytes()
}
