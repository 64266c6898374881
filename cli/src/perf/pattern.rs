//! The bytes that messages carry.

/// Words that differ by place and by seed, so that a piece that is stale, shifted or another message's shows.
#[inline]
fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (seed.rotate_left(32) ^ index as u64).wrapping_add(seed).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 32)).to_le_bytes()
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    rest.copy_from_slice(&word(seed, words.len())[..rest.len()]);
    words.iter_mut().enumerate().for_each(|(index, place)| *place = word(seed, index));
}

/// The offset of the first byte that is not as [`fill`] would leave it.
pub fn first_wrong(bytes: &[u8], seed: u64) -> Option<usize> {
    let whole = bytes.as_chunks().0.iter().enumerate().take_while(|&(index, it)| *it == word(seed, index)).count();
    let offset = bytes[8 * whole..].iter().zip(word(seed, whole)).position(|(&byte, right)| byte != right)?;
    Some(8 * whole + offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_damaged_byte_is_found() {
        let mut bytes = [0; 29];
        fill(&mut bytes, 7);
        assert_eq!(first_wrong(&bytes, 7), None);
        assert!(first_wrong(&bytes, 8).is_some() && first_wrong(&bytes[8..], 7).is_some());
        for at in 0..bytes.len() {
            let mut damaged = bytes;
            damaged[at] ^= 1;
            assert_eq!(first_wrong(&damaged, 7), Some(at));
        }
    }
}
