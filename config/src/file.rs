//! Reading a file's text, however it was saved.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

const MAX_SIZE: u64 = 1 << 20;

/// The file's text, with plain line ends and spaces. Fails with the cause.
pub(crate) fn read(path: &Path) -> Result<String, String> {
    if path == Path::new("/dev/null") {
        return Ok(String::new());
    }
    let unreadable = |cause: io::Error| format!("cannot read it: {cause}");
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err("it is not a regular file; settings are not read from folders, pipes or devices".into());
    }
    // Should a pipe have taken the file's place since, neither opening nor reading it waits.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    file.take(MAX_SIZE + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err("it is larger than 1 MiB, the limit for a file of settings".into());
    }
    let text = decode(&bytes).replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    Ok(text.replace(['\u{feff}', '\u{200b}'], ""))
}

/// What cannot be decoded becomes U+FFFD, which is harmless in a comment and refused in a value.
fn decode(bytes: &[u8]) -> String {
    // A byte-order mark overrules this.
    let unmarked = match bytes {
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, encoding, _) = unmarked.decode(bytes);
    // `echo >> FILE` leaves half a character at the end of UTF-16.
    text.strip_suffix(char::REPLACEMENT_CHARACTER).filter(|_| encoding != UTF_8).unwrap_or(&text).into()
}
