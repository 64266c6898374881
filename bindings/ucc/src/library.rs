//! The library's version, its handle, and the configurations, which hold nothing: Laneway has its own settings.

use std::ptr::NonNull;

use crate::abi::*;
use crate::call::KINDS;

pub struct Library {
    pub is_shared: bool,
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version(major: Place<u32>, minor: Place<u32>, release: Place<u32>) {
    [major, minor, release].into_iter().zip([1, 8, 0]).for_each(|(place, number)| place.set(number));
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version_string() -> Text {
    Text::new(c"1.8.0")
}

#[unsafe(no_mangle)]
extern "C" fn ucc_status_string(status: Status) -> Text {
    Text::new(match status {
        UCC_OK => c"done",
        UCC_INPROGRESS => c"under way",
        UCC_OPERATION_INITIALIZED => c"not yet posted",
        UCC_ERR_NOT_SUPPORTED => c"not supported by Laneway's libucc",
        UCC_ERR_INVALID_PARAM => c"an argument is wrong",
        UCC_ERR_NO_MEMORY => c"out of memory",
        _ => c"failed; Laneway's log has the cause",
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_init_version(
    _major: u32,
    _minor: u32,
    params: Masked<LibraryParams>,
    _config: Opaque,
    library: Place<*mut Library>,
) -> Status {
    if !library.exists() {
        return UCC_ERR_INVALID_PARAM;
    }
    library
        .set(Box::into_raw(Box::new(Library { is_shared: params.thread_mode().get() == Some(UCC_THREAD_MULTIPLE) })));
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_finalize(_library: Option<Box<Library>>) -> Status {
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_get_attr(library: Option<&Library>, attributes: Masked<LibraryAttributes>) -> Status {
    let Some(library) = library else { return UCC_ERR_INVALID_PARAM };
    attributes.thread_mode().set(if library.is_shared { UCC_THREAD_MULTIPLE } else { 0 });
    attributes.coll_types().set(KINDS.into());
    UCC_OK
}

fn blank_config(config: Place<Opaque>) -> Status {
    config.set(NonNull::dangling().as_ptr());
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_read(_prefix: Text, _file: Text, config: Place<Opaque>) -> Status {
    blank_config(config)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_read(_library: Opaque, _file: Text, config: Place<Opaque>) -> Status {
    blank_config(config)
}

/// Open MPI sets only UCC's choice of components here, and estimates of the job's size.
#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_modify(_config: Opaque, _name: Text, _value: Text) -> Status {
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_modify(_config: Opaque, _component: Text, _name: Text, _value: Text) -> Status {
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_release(_config: Opaque) {}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_release(_config: Opaque) {}
