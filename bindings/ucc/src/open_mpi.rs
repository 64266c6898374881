//! What Open MPI's use of UCC's interface leaves out, and MPI's own functions make up for.

use std::ffi::{CStr, c_int};
use std::{mem, ptr};

use crate::abi::Opaque;

type GroupOf = unsafe extern "C" fn(communicator: Opaque, group: *mut Opaque) -> c_int;
type Translate = unsafe extern "C" fn(from: Opaque, c_int, *const c_int, to: Opaque, *mut c_int) -> c_int;
type Free = unsafe extern "C" fn(group: *mut Opaque) -> c_int;
type Abort = unsafe extern "C" fn(communicator: Opaque, code: c_int) -> c_int;

pub struct OpenMpi {
    world: Opaque,
    group_of: GroupOf,
    translate: Translate,
    free: Free,
    abort: Abort,
}

fn symbol(name: &CStr) -> Option<Opaque> {
    // SAFETY: the name is a C string.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|found| !found.is_null())
}

impl OpenMpi {
    /// Finds it if it is the client, whose allgather then has its world as `info`.
    pub fn find(info: Opaque) -> Option<OpenMpi> {
        let world = symbol(c"ompi_mpi_comm_world").filter(|&world| world == info)?;
        // SAFETY: these are the functions' types in MPI, with Open MPI's handles.
        unsafe {
            let group_of = mem::transmute::<Opaque, GroupOf>(symbol(c"PMPI_Comm_group")?);
            let translate = mem::transmute::<Opaque, Translate>(symbol(c"PMPI_Group_translate_ranks")?);
            let free = mem::transmute::<Opaque, Free>(symbol(c"PMPI_Group_free")?);
            let abort = mem::transmute::<Opaque, Abort>(symbol(c"PMPI_Abort")?);
            Some(OpenMpi { world, group_of, translate, free, abort })
        }
    }

    /// Open MPI reports a failed collective as a success if it does not block, and otherwise runs it again on the spoilt
    /// buffers. So a failure ends the job, as MPI's errors do by default.
    #[cold]
    pub fn abort(&self) {
        // SAFETY: the world is live while the context is.
        unsafe { (self.abort)(self.world, 1) };
    }

    /// Open MPI names a member by its rank in its own job. After a spawn or a connect, another job's process can so pass
    /// for one of this one's, for which a team would wait for ever.
    ///
    /// # Safety
    /// The communicator must be live, and have `size` ranks.
    pub unsafe fn is_within_job(&self, communicator: Opaque, size: usize) -> bool {
        let (ranks, mut translated) = (Vec::from_iter(0..size as c_int), vec![-1; size]);
        let [mut own, mut world] = [ptr::null_mut(); 2];
        // SAFETY: both communicators are live, and each list has a number for each rank. MPI aborts on any failure.
        unsafe {
            (self.group_of)(communicator, &mut own);
            (self.group_of)(self.world, &mut world);
            (self.translate)(own, size as c_int, ranks.as_ptr(), world, translated.as_mut_ptr());
            (self.free)(&mut own);
            (self.free)(&mut world);
        }
        translated.iter().all(|&rank| rank >= 0)
    }
}
