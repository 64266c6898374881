//! What Open MPI's use of UCC's interface leaves out, and its own functions make up for.

mod datatypes;
mod entries;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{mem, ptr};

pub use entries::is_called_by_all;

use crate::abi::Opaque;
use crate::team::Team;

static FOUND: OnceLock<Option<OpenMpi>> = OnceLock::new();
/// The team of each communicator that has one, by their addresses.
static TEAMS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
/// How often those have changed. A new communicator often gets the address of one that has been freed.
static CHANGES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// This thread's last look-up: the changes until then, the communicator, and its team.
    static LAST: Cell<(u64, usize, Option<usize>)> = const { Cell::new((0, 0, None)) };
}

/// The part of Open MPI that calls UCC, with the libraries that it needs. They may be hidden from the rest of the process.
#[derive(Clone, Copy)]
struct Object(NonNull<libc::c_void>);

impl Object {
    fn holding(address: Opaque) -> Option<Object> {
        // SAFETY: the first call fills the structure, for which zeros are valid. The second loads nothing.
        unsafe {
            let mut about = mem::zeroed::<libc::Dl_info>();
            let file = (libc::dladdr(address, &mut about) != 0).then_some(about.dli_fname)?;
            NonNull::new(libc::dlopen(file, libc::RTLD_LAZY | libc::RTLD_NOLOAD)).map(Object)
        }
    }

    fn symbol(self, name: &str) -> Option<Opaque> {
        // SAFETY: the object is never closed.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), CString::new(name).ok()?.as_ptr()) }).map(NonNull::as_ptr)
    }

    /// # Safety
    /// `F` must be a pointer to a function of that one's type.
    unsafe fn function<F>(self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type.
        self.symbol(name).map(|address| unsafe { mem::transmute_copy(&address) })
    }
}

/// Defines a structure with Open MPI's functions of these names.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case, reason = "they have Open MPI's names")]
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Functions {
            fn of(object: Object) -> Option<Functions> {
                // SAFETY: these are the functions' types, with Open MPI's handles.
                Some(unsafe { Functions { $($name: object.function(stringify!($name))?,)* } })
            }
        }
    };
}

functions! {
    PMPI_Abort(Opaque, c_int);
    PMPI_Comm_group(Opaque, *mut Opaque);
    PMPI_Get_library_version(*mut c_char, *mut c_int);
    PMPI_Group_free(*mut Opaque);
    PMPI_Group_translate_ranks(Opaque, c_int, *const c_int, Opaque, *mut c_int);
    PMPI_Type_commit(*mut Opaque);
    PMPI_Type_create_hindexed(c_int, *const c_int, *const isize, Opaque, *mut Opaque);
    PMPI_Type_free(*mut Opaque);
    PMPI_Type_get_extent(Opaque, *mut isize, *mut isize);
    PMPI_Type_size_x(Opaque, *mut isize);
    ompi_datatype_get_args(Opaque, c_int, *mut c_int, *mut c_int, *mut c_int, *mut isize, *mut c_int, *mut Opaque, *mut c_int);
    ompi_datatype_sndrcv(Opaque, c_int, Opaque, Opaque, c_int, Opaque);
    opal_progress();
}

pub struct OpenMpi {
    functions: Functions,
    originals: entries::Originals,
    pub world: Opaque,
    packed: Opaque,
    /// Other versions' collectives take other arguments.
    is_fifth: bool,
}

// SAFETY: it holds only the addresses of functions and of Open MPI's constants.
unsafe impl Send for OpenMpi {}
// SAFETY: as above.
unsafe impl Sync for OpenMpi {}

impl OpenMpi {
    /// Finds it by one of its functions that it has given to UCC, and its world.
    pub fn find(function: Opaque, world: Opaque) -> Option<&'static OpenMpi> {
        let find = || {
            let object = Object::holding(function)?;
            let originals = entries::Originals::of(object);
            let (functions, mut version) = (Functions::of(object)?, [0_u8; 256]);
            // SAFETY: that is the most that it writes.
            unsafe { (functions.PMPI_Get_library_version)(version.as_mut_ptr().cast(), &mut 0) };
            // A program may have its own copy of a constant, which is then the one that counts.
            let anywhere = Object(NonNull::new(
                // SAFETY: this opens the program itself.
                unsafe { libc::dlopen(ptr::null(), libc::RTLD_LAZY) },
            )?);
            let packed = [anywhere, object].into_iter().find_map(|it| it.symbol("ompi_mpi_packed"))?;
            Some(OpenMpi { functions, originals, world, packed, is_fifth: version.starts_with(b"Open MPI v5.") })
        };
        FOUND.get_or_init(find).as_ref()
    }

    /// Open MPI reports a failed collective as a success if it does not block, and otherwise runs it again on the spoilt
    /// buffers. So a failure ends the job, as MPI's errors do by default.
    #[cold]
    pub fn abort(&self) {
        // SAFETY: the world is live while the context is.
        unsafe { (self.functions.PMPI_Abort)(self.world, 1) };
    }

    /// Open MPI names a member by its rank in its own job. After a spawn or a connect, another job's process can so pass
    /// for one of this one's, for which a team would wait for ever.
    ///
    /// # Safety
    /// The communicator must be live, and have `size` ranks.
    pub unsafe fn is_within_job(&self, communicator: Opaque, size: usize) -> bool {
        let (ranks, mut translated) = (Vec::from_iter(0..size as c_int), vec![-1; size]);
        let ([mut own, mut world], mpi) = ([ptr::null_mut(); 2], &self.functions);
        // SAFETY: both communicators are live, and each list has a number for each rank. MPI aborts on any failure.
        unsafe {
            (mpi.PMPI_Comm_group)(communicator, &mut own);
            (mpi.PMPI_Comm_group)(self.world, &mut world);
            (mpi.PMPI_Group_translate_ranks)(own, size as c_int, ranks.as_ptr(), world, translated.as_mut_ptr());
            (mpi.PMPI_Group_free)(&mut own);
            (mpi.PMPI_Group_free)(&mut world);
        }
        translated.iter().all(|&rank| rank >= 0)
    }
}

/// Has a communicator's collectives find their team, or no longer.
pub fn link(communicator: Opaque, team: Option<&Team>) {
    let mut teams = TEAMS.lock().unwrap_or_else(PoisonError::into_inner);
    match team {
        Some(team) => teams.insert(communicator.addr(), ptr::from_ref(team).expose_provenance()),
        None => teams.remove(&communicator.addr()),
    };
    // A client that hands a communicator to another thread orders this before that thread's call.
    CHANGES.fetch_add(1, Ordering::Relaxed);
}

/// # Safety
/// The communicator must stay live during `'a`.
unsafe fn team_of<'a>(communicator: Opaque) -> Option<&'a Team> {
    let (changes, address) = (CHANGES.load(Ordering::Relaxed), communicator.addr());
    let (last_changes, last_address, mut team) = LAST.get();
    if (last_changes, last_address) != (changes, address) {
        team = TEAMS.lock().unwrap_or_else(PoisonError::into_inner).get(&address).copied();
        LAST.set((changes, address, team));
    }
    // SAFETY: a team lives as long as its communicator, or else is unlinked first.
    Some(unsafe { &*ptr::with_exposed_provenance(team?) })
}
