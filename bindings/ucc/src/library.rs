//! The library's version, its handle, and the configurations, which hold nothing: Laneway has its own settings.

use std::ptr::without_provenance_mut;

use crate::abi::*;
use crate::call::KINDS;

/// The configurations that there are.
const BLANK: Opaque = without_provenance_mut(1);
const OPEN_MPIS: Opaque = without_provenance_mut(2);

pub struct Library {
    pub is_shared: bool,
    /// Its client is Open MPI's component for collectives, which names itself as it reads the configuration.
    pub is_open_mpis: bool,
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
    config: Opaque,
    library: Place<*mut Library>,
) -> Status {
    if !library.exists() {
        return UCC_ERR_INVALID_PARAM;
    }
    let is_shared = params.thread_mode().get() == Some(UCC_THREAD_MULTIPLE);
    library.set(Box::into_raw(Box::new(Library { is_shared, is_open_mpis: config == OPEN_MPIS })));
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

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_read(prefix: Text, _file: Text, config: Place<Opaque>) -> Status {
    config.set(if prefix.get().is_some_and(|prefix| prefix == "OMPI") { OPEN_MPIS } else { BLANK });
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_read(_library: Opaque, _file: Text, config: Place<Opaque>) -> Status {
    config.set(BLANK);
    UCC_OK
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
