//! Loading a plugin and checking that it speaks this ABI.

mod elf;

use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Arc;

use abi_stable::abi_stability::check_layout_compatibility;
use abi_stable::type_layout::TypeLayout;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::{Domain, call};
use crate::abi::{self, Array, Bytes, Entry, Host, RawDevice, Table};
use crate::{Code, Device, DeviceFlags, Level, Result, Setting, Value};

/// Receives plugins' log lines.
pub trait Logger {
    /// Handles one line, from any thread.
    fn log(level: Level, text: &str);
}

/// A plugin whose table has been checked.
#[derive(Clone)]
pub struct Plugin {
    name: String,
    table: Table,
}

/// Whether the fields that are about to be followed hold what they should. In another layout, they hold their neighbours.
fn is_plausible(table: &Table) -> bool {
    const LONGEST_NAME: usize = 255;
    const FIRST_PAGE_ENDS: usize = 4096;
    let is_pointer = |address: usize| address >= FIRST_PAGE_ENDS;
    let Table { size, name, layouts, .. } = *table;
    let has_layouts = is_pointer(layouts.first.addr()) && layouts.stride == size_of::<usize>();
    (size as usize).is_multiple_of(align_of::<Table>())
        && is_pointer(name.data.addr())
        && (1..=LONGEST_NAME).contains(&name.length)
        && (layouts.count == 0 || (has_layouts && layouts.count <= usize::from(table.minor) + 1))
}

/// The functions that a table lacks, and that a plugin in its role cannot do without.
fn lacking(table: &Table) -> Vec<&'static str> {
    macro_rules! null {
        ($($function:ident),*) => { [$(table.$function.is_none().then_some(stringify!($function))),*] };
    }
    let of_transport = null!(address, connect, close, reserve, commit);
    let is_transport = of_transport.contains(&None);
    null!(discover, open_port, poll)
        .into_iter()
        .chain(of_transport.into_iter().filter(|_| is_transport))
        .flatten()
        .collect()
}

impl Plugin {
    /// The name of the library that holds the plugin `name`.
    pub fn file_name(name: &str) -> String {
        format!("liblaneway_{name}.so")
    }

    /// The name of the plugin that a library should hold, if the file is named like one.
    pub fn name_in(file_name: &str) -> Option<&str> {
        let name = file_name.strip_prefix("liblaneway_")?.strip_suffix(".so")?;
        (!name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')).then_some(name)
    }

    /// Loads the plugin `name` from a library, which is never unloaded.
    ///
    /// # Safety
    /// This runs the library's code, which must keep the ABI of the version that it states.
    pub unsafe fn load(file: &Path, name: &str) -> Result<Plugin> {
        let refused = |error: libloading::Error| Code::Invalid.because(error.to_string());
        if let Some((has, needs)) = elf::shortfall(file) {
            return Err(Code::Invalid.because(format!("it is cut short, at {has} of {needs} bytes; copy it again")));
        }
        // SAFETY: the caller trusts the library, and the ABI fixes the symbol's type.
        unsafe {
            // Bound lazily, a symbol that the library lacks would end the process at its first use.
            let library = ManuallyDrop::new(Library::open(Some(file), RTLD_NOW | RTLD_LOCAL).map_err(refused)?);
            let plugin = Plugin::link(*library.get(format!("laneway_plugin_{name}").as_bytes()).map_err(refused)?)?;
            if plugin.name != name {
                return Err(Code::Invalid.because(format!("its table is named {:?}, not {name:?}", plugin.name)));
            }
            Ok(plugin)
        }
    }

    /// Takes a plugin that is already in this process.
    ///
    /// # Safety
    /// The plugin must keep the ABI of the version that it states.
    pub unsafe fn link(entry: Entry) -> Result<Plugin> {
        let refuse = |text: String| Err(Code::Invalid.because(text));
        // SAFETY: the caller trusts the plugin.
        let theirs = unsafe { entry() };
        if theirs.is_null() {
            return refuse("it has no table".into());
        }
        // SAFETY: in every version a table begins with these fields, and zeros are valid in the others.
        let Table { major, minor, size, .. } = unsafe { abi::read_prefix(theirs, std::mem::offset_of!(Table, name)) };
        if major != abi::MAJOR {
            let ours = abi::MAJOR;
            return refuse(format!("it has ABI version {major}.{minor} and this host has version {ours}; rebuild it"));
        }
        // SAFETY: the table has `size` bytes, laid out as this major version says.
        let table: Table = unsafe { abi::read_prefix(theirs, size as usize) };
        if !is_plausible(&table) {
            return refuse(format!(
                "its table of {size} bytes is laid out differently; rebuild it with Laneway's header"
            ));
        }
        let lacking = lacking(&table).join(", ");
        if !lacking.is_empty() {
            return refuse(format!("its table of {size} bytes lacks {lacking}"));
        }
        // SAFETY: the layouts and the name are statics of a library that is never unloaded.
        unsafe {
            for (ours, theirs) in
                Table::LAYOUTS.iter().zip(table.layouts.to_vec()).filter(|(ours, theirs)| *ours != theirs)
            {
                let Some(theirs) = theirs.cast::<TypeLayout>().as_ref() else { continue };
                let checked = check_layout_compatibility(&*ours.cast::<TypeLayout>(), theirs);
                if let Err(difference) = checked.into_result() {
                    let gist: Vec<_> = difference.to_string().split_whitespace().take(60).map(String::from).collect();
                    return refuse(format!("its types are laid out differently; rebuild it ({})", gist.join(" ")));
                }
            }
            Ok(Plugin { name: table.name.to_text(), table })
        }
    }

    /// The plugin's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it reaches peers, as opposed to being a memory engine.
    pub fn is_transport(&self) -> bool {
        self.table.connect.is_some()
    }

    /// Whether it can listen on socket addresses and dial them.
    pub fn listens(&self) -> bool {
        self.table.flags & Table::LISTENS != 0
    }

    /// The settings that it declares.
    pub fn settings(&self) -> Vec<Setting> {
        let Some(settings) = self.table.settings else { return Vec::new() };
        // SAFETY: the plugin keeps the ABI, so the array and its texts are static.
        unsafe { settings().to_vec().iter().map(|raw| Setting::from_raw(raw)).collect() }
    }

    /// The same plugin, which is told as it finds its devices whether the setting `transports` names it.
    pub fn named(&self, is_named: bool) -> Plugin {
        let discover = self.table.discover_named.filter(|_| is_named).or(self.table.discover);
        Plugin { name: self.name.clone(), table: Table { discover, ..self.table } }
    }

    /// Finds its devices, given a value for each of its [settings](Plugin::settings), in order.
    pub fn discover<L: Logger>(&self, values: &[Value]) -> Result<Vec<Device<Arc<Domain>>>> {
        unsafe extern "C" fn log<L: Logger>(level: Level, text: Bytes) {
            // SAFETY: the plugin keeps the ABI, so the text is valid for the call.
            let text = unsafe { text.to_text() };
            // A logger that panics must not unwind into the plugin, and there is nowhere else to report it.
            let _ = std::panic::catch_unwind(|| L::log(level, &text));
        }
        let host =
            const { &Host { major: abi::MAJOR, minor: abi::MINOR, size: size_of::<Host>() as u32, log: log::<L> } };
        let values: Vec<_> = values.iter().map(Value::to_raw).collect();
        // SAFETY: a raw device is integers and pointers, for which zeros are valid.
        let mut found = vec![unsafe { std::mem::zeroed::<RawDevice>() }; abi::MAX_DEVICES];
        let (first, stride, mut count) = (found.as_mut_ptr(), size_of::<RawDevice>(), found.len());
        // SAFETY: the plugin keeps the ABI, and `found` has `count` entries.
        let status = unsafe { call!(self.table, discover(host, Array::new(&values), first, stride, &mut count)) };
        self.table.done(status)?;
        // SAFETY: the plugin has just described these devices, and each is taken once.
        Ok(found.iter().take(count).map(|raw| unsafe { self.device(raw) }).collect())
    }

    /// # Safety
    /// `raw` must come from this plugin's `discover`, and be taken only once.
    unsafe fn device(&self, raw: &RawDevice) -> Device<Arc<Domain>> {
        // SAFETY: what a raw device points to lives until its domain is dropped, after the copies.
        unsafe {
            let domain = Arc::new(Domain::new(self.table, raw.domain));
            let problem = raw.problem.to_text();
            Device {
                name: raw.name.to_text(),
                flags: DeviceFlags(raw.flags),
                poll_ns: raw.poll_ns,
                capabilities: raw.capabilities.to_vec(),
                staging: raw.staging.to_vec(),
                domain: if problem.is_empty() { Ok(domain) } else { Err(problem) },
            }
        }
    }
}
