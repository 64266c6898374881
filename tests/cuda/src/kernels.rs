//! Imitations of the plugins' kernels. Neither the PTX nor the source is run.

use std::ffi::{CStr, c_char, c_void};
use std::slice;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::arithmetic::combine;
use crate::machine::MULTIPROCESSORS;
use crate::memory::Kind;
use crate::state::{Driver, INVALID_HANDLE, INVALID_VALUE, MISALIGNED_ADDRESS, NOT_FOUND, Result, require};
use crate::streams::Work;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Reduction {
    operation: u32,
    element: u16,
    width: u16,
    count: u64,
    inputs: usize,
    used: usize,
    /// The inputs, and then the outputs.
    arrays: [u64; 32],
}

/// The start of a copying kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Launch {
    guard: u64,
    flag: u64,
    epoch: u32,
    value: u32,
    is_local: u64,
}

#[repr(C)]
struct Table {
    launch: Launch,
    pieces: u64,
    count: u32,
    share: u32,
}

#[derive(Clone, Copy)]
pub enum Function {
    /// With room for so many pieces.
    CopyList(u32),
    CopyTable,
    Reduce,
    /// The tests' own.
    Spin,
}

impl Function {
    /// Each kernel's name, and the size of its parameter.
    const ALL: [(Function, &str, usize); 5] = [
        (Function::CopyList(32), "copy_few", size_of::<Launch>() + 32 * 24),
        (Function::CopyList(169), "copy_list", size_of::<Launch>() + 169 * 24),
        (Function::CopyTable, "copy_table", size_of::<Table>()),
        (Function::Reduce, "reduce", size_of::<Reduction>()),
        (Function::Spin, "spin", 16),
    ];
}

impl Driver {
    /// Takes PTX, or HIP's source.
    pub fn load_module(&mut self, text: &CStr) -> Result<u64> {
        let (context, module) = (self.current()?.0, self.new_handle());
        self.modules.insert(module, (context, text.to_string_lossy().into()));
        Ok(module)
    }

    pub fn reduce(&self, work: &Reduction, ordinal: u32) -> Result {
        let (width, length) = (usize::from(work.width), work.count * u64::from(work.width));
        require(work.arrays.iter().all(|address| address.is_multiple_of(width as u64)), MISALIGNED_ADDRESS)?;
        let (inputs, outputs) = work.arrays[..work.used].split_at(work.inputs);
        let mut results = self.read(inputs[0], length, ordinal)?;
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        for &input in &inputs[1..] {
            for (left, right) in results.chunks_mut(width).zip(self.read(input, length, ordinal)?.chunks(width)) {
                let result = combine(work.operation, (work.element, work.width), word(left), word(right));
                left.copy_from_slice(&result.to_le_bytes()[..width]);
            }
        }
        outputs.iter().try_for_each(|&output| {
            self.check_reach(output, length, ordinal)?;
            self.copy([results.as_ptr() as u64, output, length], None)
        })
    }

    /// Does a copying kernel's work and sets its flag, unless it has been revoked.
    pub fn guarded(&self, launch: Launch, ordinal: u32, work: impl FnOnce() -> Result) -> Result {
        if self.word(launch.guard + 4)?.load(SeqCst) == launch.epoch {
            work()?;
            if launch.flag != 0 {
                self.check_reach(launch.flag, 4, ordinal)?;
                self.word(launch.flag)?.store(launch.value, SeqCst);
            }
        }
        Ok(())
    }

    /// A table is read only when its kernel runs, so one that has been overwritten by then shows.
    pub fn gather_table(&self, address: u64, count: u32, ordinal: u32) -> Result {
        let bytes = self.read(address, u64::from(count) * 24, ordinal)?;
        let pieces = bytes.as_chunks::<8>().0.as_chunks::<3>().0;
        pieces.iter().try_for_each(|piece| self.copy(piece.map(u64::from_le_bytes), Some(ordinal)))
    }

    fn read(&self, address: u64, length: u64, ordinal: u32) -> Result<Vec<u8>> {
        self.check_reach(address, length, ordinal)?;
        let mut bytes = vec![0; length as usize];
        self.copy([address, bytes.as_mut_ptr() as u64, length], None).map(|()| bytes)
    }
}

functions! {
    fn cuLinkCreate_v2(driver, _count: u32, _options: u64, _values: u64, link: &mut u64) {
        *link = driver.current().map(|_| driver.new_handle())?;
    }

    // An image is the PTX itself.
    fn cuLinkAddData_v2(
        driver, link: u64, _kind: u32, text: *const u8, length: usize, _name: u64, _count: u32, _options: u64,
        _values: u64,
    ) {
        // SAFETY: the text has that length.
        driver.links.insert(link, unsafe { slice::from_raw_parts(text, length) }.to_vec());
    }

    fn cuLinkComplete(driver, link: u64, image: &mut *const u8, length: &mut usize) {
        (*image, *length) = driver.links.get(&link).map(|text| (text.as_ptr(), text.len())).ok_or(INVALID_HANDLE)?;
    }

    fn cuLinkDestroy(driver, link: u64) {
        driver.links.remove(&link);
    }

    fn cuModuleGetGlobal_v2(driver, address: &mut u64, length: &mut usize, module: u64, _name: u64) {
        let (_, text) = driver.modules.get(&module).ok_or(INVALID_HANDLE)?;
        require(text.contains("guards[65536]") || text.contains("Guard guards[4096]"), NOT_FOUND)?;
        (*address, *length) = (driver.allocate(65536, Kind::Plain)?, 65536);
    }

    fn cuModuleLoadData(driver, module: &mut u64, text: *const c_char) {
        driver.finish(&driver.end_of_context(driver.current()?.0))?;
        // SAFETY: PTX is a C string.
        *module = driver.load_module(unsafe { CStr::from_ptr(text) })?;
    }

    fn cuModuleGetFunction(driver, function: &mut u64, module: u64, name: *const c_char) {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let &(context, ref text) = driver.modules.get(&module).ok_or(INVALID_HANDLE)?;
        let (found, _, size) = Function::ALL.into_iter().find(|it| it.1 == name).ok_or(NOT_FOUND)?;
        let [in_ptx, in_source] = [format!("{name}_param_0[{size}]"), format!("void {name}(")];
        require(text.contains(&in_ptx) || text.contains(&in_source), NOT_FOUND)?;
        *function = driver.new_handle();
        driver.functions.insert(*function, (context, found));
    }

    fn cuLaunchKernel(
        driver, function: u64, columns: u32, rows: u32, _layers: u32, _width: u32, _height: u32, _depth: u32,
        _shared: u32, stream: u64, parameter: &*const c_void, _extra: u64,
    ) {
        let &(context, function) = driver.functions.get(&function).ok_or(INVALID_HANDLE)?;
        require(context == driver.current()?.0, INVALID_HANDLE)?;
        require(columns > 0 && (1..1 << 16).contains(&rows), INVALID_VALUE)?;
        // SAFETY: each kernel's one parameter is what it is read as here.
        let work = unsafe {
            match function {
                Function::CopyList(room) => {
                    require(columns <= room, INVALID_VALUE)?;
                    let launch = parameter.cast::<Launch>();
                    Work::Gather(*launch, slice::from_raw_parts(launch.add(1).cast(), columns as usize).to_vec())
                }
                Function::CopyTable => {
                    let Table { launch, pieces, count, share } = parameter.cast::<Table>().read();
                    require((1..=32).contains(&share) && columns == count.div_ceil(share), INVALID_VALUE)?;
                    Work::GatherTable(launch, pieces, count)
                }
                Function::Spin => {
                    let [word, nanoseconds] = *parameter.cast::<[u64; 2]>();
                    let until = Instant::now() + Duration::from_nanos(nanoseconds);
                    Work::Spin { word, until, fills_gpu: columns >= 2 * MULTIPROCESSORS }
                }
                Function::Reduce => driver.admit("launch reduce").map(|()| Work::Reduce(Box::new(*parameter.cast())))?,
            }
        };
        driver.issue(stream, work)?;
    }
}
