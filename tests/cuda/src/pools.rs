//! Stream-ordered pools that can be exported.
//!
//! As with the driver, importing a pool or one of its addresses again gives the same as before, and one release ends it.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use crate::memory::{Kind, Physical, new_file, reserve};
use crate::sharing::{Opaque, Properties, export, import};
use crate::state::{INVALID_DEVICE, INVALID_VALUE, require};

pub struct Pool {
    /// It names the pool, and holds its GPU's number. An importer lacks it.
    file: Option<File>,
    inode: u64,
    gpu: u8,
    pub handle_types: u32,
    is_exported: bool,
    /// The ordinal that has been given access to an imported pool.
    access: Option<u32>,
}

impl Pool {
    fn of(file: &File) -> Pool {
        let (inode, mut gpu) = (file.metadata().unwrap().ino(), [0]);
        file.read_exact_at(&mut gpu, 0).unwrap();
        Pool { file: None, inode, gpu: gpu[0], handle_types: 0, is_exported: false, access: None }
    }
}

functions! {
    fn cuMemPoolCreate(driver, pool: &mut u64, properties: &Properties) {
        let file = new_file(&[driver.gpu(properties.location[1])?], 0);
        let made = Pool { handle_types: properties.handle_types, ..Pool::of(&file) };
        *pool = driver.new_handle();
        driver.pools.insert(*pool, Pool { file: Some(file), ..made });
    }

    fn cuMemPoolDestroy(driver, pool: u64) {
        let is_imported_from = |kind| matches!(kind, Kind::Imported(from, _) if from == pool);
        require(!driver.ranges.values().any(|range| is_imported_from(range.kind)), INVALID_VALUE)?;
        driver.pools.remove(&pool).ok_or(INVALID_VALUE)?;
    }

    fn cuMemAllocFromPoolAsync(driver, address: &mut u64, length: usize, pool: u64, _stream: u64) {
        *address = driver.allocate(length, Kind::Pooled(pool))?;
    }

    fn cuMemPoolExportToShareableHandle(driver, to: *mut u8, pool: u64, kind: u32, _flags: u64) {
        let pool = driver.pools.get_mut(&pool).ok_or(INVALID_VALUE)?;
        // SAFETY: the caller gives room for that kind.
        unsafe { export(pool.file.as_ref().ok_or(INVALID_VALUE)?, pool.handle_types, to, kind) }?;
        pool.is_exported = true;
    }

    fn cuMemPoolExportPointer(driver, to: *mut Opaque, address: u64) {
        let range = driver.ranges.get(&address).ok_or(INVALID_VALUE)?;
        let is_exported = |pool| driver.pools.get(&pool).is_some_and(|it| it.is_exported);
        require(matches!(range.kind, Kind::Pooled(pool) if is_exported(pool)), INVALID_VALUE)?;
        let made = Opaque::of(range.memory.as_ref().unwrap().file()?, address);
        // SAFETY: the caller gives room for it.
        unsafe { to.write_unaligned(made) };
    }

    fn cuMemPoolImportFromShareableHandle(driver, pool: &mut u64, from: *const Opaque, kind: u32, _flags: u64) {
        // SAFETY: the caller gives a handle of that kind.
        let found = Pool::of(&unsafe { import(from, kind) }?);
        let known = driver.pools.iter().find(|(_, it)| it.inode == found.inode).map(|(&handle, _)| handle);
        *pool = known.unwrap_or_else(|| driver.new_handle());
        driver.pools.entry(*pool).or_insert(found);
    }

    fn cuMemPoolSetAccess(driver, pool: u64, access: &[u32; 3], _count: usize) {
        driver.check_access(access[1], driver.pools.get(&pool).ok_or(INVALID_VALUE)?.gpu).or(Err(INVALID_DEVICE))?;
        driver.pools.get_mut(&pool).unwrap().access = Some(access[1]);
    }

    fn cuMemPoolImportPointer(driver, address: &mut u64, pool: u64, from: *const Opaque) {
        // SAFETY: the caller gives what an export wrote.
        let from = unsafe { from.read_unaligned() };
        let (kind, ordinal) = (Kind::Imported(pool, from.address), driver.pools.get(&pool).ok_or(INVALID_VALUE)?.access);
        let memory = Arc::new(Physical::open(&from.open()?));
        *address = match driver.ranges.iter().find(|(_, range)| range.kind == kind) {
            Some((&base, _)) => base,
            None => driver.add_range(reserve(memory.length), memory.length, kind, Some((ordinal.unwrap_or(u32::MAX), memory))),
        };
    }
}
