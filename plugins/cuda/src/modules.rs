//! Loading the kernels into a GPU's context, once that is idle.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use laneway_plugin_api::{Level, Result, log};

use crate::Gpu;
use crate::gpu::context_id;
use crate::idle::{Activity, activity};
use crate::kernel::{self, CopyKernels, Kernel};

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

impl Modules {
    fn loaded(&self) -> Result<MutexGuard<'_, Loaded>> {
        let (context, mut loaded) = (context_id()?, self.loaded.lock().unwrap_or_else(PoisonError::into_inner));
        if loaded.context != context {
            *loaded = Loaded { context, ..Loaded::default() };
        }
        Ok(loaded)
    }

    fn images(&self) -> [Result<&[u8]>; 2] {
        [(&self.copy_image, kernel::COPY), (&self.reduce_image, kernel::REDUCE)]
            .map(|(image, text)| image.get_or_init(|| kernel::compile(text)).as_deref().map_err(Clone::clone))
    }
}

impl Gpu {
    /// The kernels that copy, if they are loaded or can be now. The context must be current.
    pub(crate) fn copy_kernels(&self) -> Option<Arc<CopyKernels>> {
        let mut loaded = self.modules.loaded().ok()?;
        if loaded.copy.is_none()
            && let [copy, reduce] = self.modules.images()
            && activity() == Ok(Activity::Idle)
        {
            let warn =
                |cause: &_| log(Level::WARN, &format!("GPU {} copies pieces one by one: {cause}", self.ordinal()));
            loaded.copy = Some(copy.and_then(CopyKernels::load).map(Arc::new).inspect_err(warn));
            // The context may not be idle again.
            loaded.reduce = loaded.reduce.or_else(|| reduce.and_then(kernel::load_reduce).ok());
        }
        loaded.copy.as_ref()?.as_ref().ok().cloned()
    }

    /// The same for the kernel that reduces. Nothing else can, so a failure to load is not remembered.
    pub(crate) fn reduce_kernel(&self) -> Result<Option<Kernel>> {
        let mut loaded = self.modules.loaded()?;
        if loaded.reduce.is_none()
            && let [_, image] = self.modules.images()
            && let Activity::Idle | Activity::Busy(TESTS_BEFORE_WAITING..) = activity()?
        {
            loaded.reduce = Some(kernel::load_reduce(image?)?);
        }
        Ok(loaded.reduce)
    }
}
