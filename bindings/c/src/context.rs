//! Contexts.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use laneway::Settings;

use crate::arguments::{array, output, owned, text};
use crate::logging;
use crate::status::{OK, Status, guard, invalid};

/// The plugins and their devices. Any thread may use it.
pub struct Context(pub(crate) laneway::Context);

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn laneway_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Opens a context with the settings from the config files and the environment, and then `count` more, each of the
/// form "name=value".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_open(
    settings: *const *const c_char,
    count: usize,
    context: *mut *mut Context,
) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for its pointers.
        let (changes, context) = unsafe { (array(settings, count, "settings")?, output(context, "context")?) };
        let mut settings = Settings::load()?;
        for &change in changes {
            // SAFETY: as above.
            let change = unsafe { text(change, "settings[i]") }?;
            let malformed = || invalid(format_args!("the setting {change:?} is not of the form name=value"));
            let (name, value) = change.split_once('=').ok_or_else(malformed)?;
            settings.set(name.trim(), value)?;
        }
        settings.extend_plugin_path(own_folder());
        logging::print_if_asked(&settings);
        context.write(Box::into_raw(Box::new(Context(laneway::open_with(settings)?))));
        Ok(OK)
    })
}

/// Gives a context up. Its workers and regions stay valid until they are closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_close(context: *mut Context) -> Status {
    // SAFETY: the caller gives the context up.
    guard(|| unsafe { owned(context, "context") }.map(|_| OK))
}

/// The folder `laneway` beside the shared library, which holds the archive's plugins.
fn own_folder() -> Option<PathBuf> {
    static ANCHOR: u8 = 0;
    // SAFETY: zeros are a valid `Dl_info`, and the name that it gets lasts as long as this library.
    let file = unsafe {
        let mut about: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr((&raw const ANCHOR).cast(), &mut about) != 0 && !about.dli_fname.is_null();
        Path::new(OsStr::from_bytes(is_found.then(|| CStr::from_ptr(about.dli_fname))?.to_bytes()))
    };
    // Linked statically, this is in a program. A relative name would depend on the working directory.
    let is_own = file.is_absolute() && file.file_name()?.as_bytes().starts_with(b"liblaneway.so");
    file.with_file_name("laneway").canonicalize().ok().filter(|folder| is_own && folder.is_dir())
}
