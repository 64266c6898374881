//! A list of offsets and lengths. A short one is varints. A long one is whole words, which cost no more than a copy.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

pub(crate) type Pieces = SmallVec<[(u64, u64); 1]>;

const MOST_VARINTS: usize = 64;

#[derive(Serialize)]
enum Written<'a> {
    Varints(&'a [(u64, u64)]),
    Words(#[serde(serialize_with = "words")] &'a [(u64, u64)]),
}

#[derive(Deserialize)]
enum Read<'a> {
    Varints(Pieces),
    Words(&'a [u8]),
}

fn words<S: Serializer>(pieces: &[(u64, u64)], out: S) -> Result<S::Ok, S::Error> {
    let words: Vec<_> = pieces.iter().map(|&(offset, length)| [offset.to_le_bytes(), length.to_le_bytes()]).collect();
    out.serialize_bytes(words.as_flattened().as_flattened())
}

pub(super) fn serialize<S: Serializer>(pieces: &Pieces, out: S) -> Result<S::Ok, S::Error> {
    if pieces.len() <= MOST_VARINTS { Written::Varints(pieces) } else { Written::Words(pieces) }.serialize(out)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Pieces, D::Error> {
    match Read::deserialize(from)? {
        Read::Varints(pieces) => Ok(pieces),
        Read::Words(bytes) if bytes.len().is_multiple_of(16) => {
            let words = bytes.as_chunks().0.as_chunks().0.iter();
            let pieces = words.map(|&[offset, length]| (u64::from_le_bytes(offset), u64::from_le_bytes(length)));
            Ok(pieces.collect::<Vec<_>>().into())
        }
        Read::Words(_) => Err(serde::de::Error::custom("a list ends within a piece")),
    }
}
