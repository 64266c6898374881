//! Loading the kernels into a GPU's context, once that is idle if loading would wait.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use laneway_plugin_api::{Level, Result, log};

use crate::idle::Activity;
use crate::kernel::{self, CopyKernels, Kernel};
use crate::{Gpu, Module};

/// Nothing but a kernel can reduce. So a context that has failed this many tests, and whose kernels therefore come and
/// go, is waited for.
const TESTS_BEFORE_WAITING: u32 = 3;

#[derive(Debug, Default)]
pub(crate) struct Modules {
    /// They are compiled first, so that another thread has little time to launch between the test and the load.
    copy_image: OnceLock<Result<Vec<u8>>>,
    reduce_image: OnceLock<Result<Vec<u8>>>,
    loaded: Mutex<Loaded>,
}

#[derive(Debug, Default)]
struct Loaded {
    /// The context's id. A reset changes it, and unloads the kernels.
    context: u64,
    copy: Option<Result<Arc<CopyKernels>>>,
    reduce: Option<Kernel>,
}

impl Gpu {
    fn loaded(&self) -> Result<MutexGuard<'_, Loaded>> {
        let context = self.driver().vendor().context_id()?;
        let mut loaded = self.modules.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if loaded.context != context {
            *loaded = Loaded { context, ..Loaded::default() };
        }
        Ok(loaded)
    }

    fn images(&self) -> [Result<&[u8]>; 2] {
        [(&self.modules.copy_image, Module::Copy), (&self.modules.reduce_image, Module::Reduce)].map(
            |(image, module)| {
                image.get_or_init(|| self.driver().vendor().compile(module, self)).as_deref().map_err(Clone::clone)
            },
        )
    }

    /// The work that loading a module would wait for.
    fn in_the_way(&self) -> Result<Activity> {
        if self.driver().profile().loading_waits { self.driver().activity() } else { Ok(Activity::Idle) }
    }

    /// The kernels that copy, if they are loaded or can be now. The context must be current.
    pub(crate) fn copy_kernels(&self) -> Option<Arc<CopyKernels>> {
        let mut loaded = self.loaded().ok()?;
        if loaded.copy.is_none()
            && let [copy, reduce] = self.images()
            && self.in_the_way() == Ok(Activity::Idle)
        {
            let warn =
                |cause: &_| log(Level::WARN, &format!("GPU {} copies pieces one by one: {cause}", self.ordinal()));
            loaded.copy = Some(copy.and_then(|image| CopyKernels::load(self, image)).map(Arc::new).inspect_err(warn));
            // The context may not be idle again.
            loaded.reduce = loaded.reduce.or_else(|| reduce.and_then(|image| kernel::load_reduce(self, image)).ok());
        }
        loaded.copy.as_ref()?.as_ref().ok().cloned()
    }

    /// The same for the kernel that reduces. Nothing else can, so a failure to load is not remembered.
    pub(crate) fn reduce_kernel(&self) -> Result<Option<Kernel>> {
        let mut loaded = self.loaded()?;
        if loaded.reduce.is_none()
            && let [_, image] = self.images()
            && let Activity::Idle | Activity::Busy(TESTS_BEFORE_WAITING..) = self.in_the_way()?
        {
            loaded.reduce = Some(kernel::load_reduce(self, image?)?);
        }
        Ok(loaded.reduce)
    }
}
