//! The sources of settings, and their order.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::assignment::{Assignment, Raw};
use crate::error::{Error, Origin};
use crate::syntax::Item;
use crate::{Settings, file, syntax};

const PREFIX: &str = "LANEWAY_";
const FILE_VARIABLE: &str = "LANEWAY_CONFIG";
/// A table that holds the core's settings, as the top of a file does.
const HEADING: &str = "laneway";
pub(crate) const SYSTEM_FILE: &str = "/etc/laneway/laneway.toml";

pub(crate) type Variables = BTreeMap<OsString, OsString>;

/// The variables that have a value. A script's `NAME=$UNSET` asks for nothing.
pub(crate) fn variables(
    environment: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
) -> Variables {
    let environment = environment.into_iter().map(|(name, value)| (name.into(), value.into()));
    environment.filter(|(_, value)| !value.as_encoded_bytes().trim_ascii().is_empty()).collect()
}

impl Settings {
    /// Reads the defaults, `/etc/laneway/laneway.toml`, `laneway/laneway.toml` in the user's config folder, the file
    /// in `LANEWAY_CONFIG` and the `LANEWAY_*` variables. Each wins over those before it.
    pub fn load() -> Result<Settings, Error> {
        Settings::load_from(Path::new(SYSTEM_FILE), std::env::vars_os())
    }

    /// As [`Settings::load`], with another file for the whole system and another environment.
    #[doc(hidden)]
    pub fn load_from(
        system_file: &Path,
        environment: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Settings, Error> {
        Settings::default().overlay(system_file, variables(environment))
    }

    /// Laneway's folder in the user's config folder, which need not exist.
    #[doc(hidden)]
    pub fn user_folder() -> Option<PathBuf> {
        user_folder(&variables(std::env::vars_os()))
    }

    /// Lays the files and the variables over these settings.
    pub(crate) fn overlay(mut self, system_file: &Path, variables: Variables) -> Result<Settings, Error> {
        let user_file = user_folder(&variables).map(|folder| folder.join("laneway.toml"));
        for usual in [Some(system_file.to_owned()), user_file].into_iter().flatten() {
            if usual.exists() {
                self.apply_file(&usual)?;
            }
        }
        if let Some(named) = variables.get(OsStr::new(FILE_VARIABLE)).map(Path::new) {
            let origin = Origin::Variable(FILE_VARIABLE.into());
            named.metadata().map_err(|cause| origin.error(format!("cannot read {named:?}: {cause}")))?;
            self.apply_file(named)?;
        }
        for (variable, value) in &variables {
            self.apply_variable(&variable.to_string_lossy(), value)?;
        }
        Ok(self)
    }

    /// Lays a file of settings over these. After an error, nothing has changed.
    pub fn read_file(&mut self, path: impl AsRef<Path>) -> Result<&mut Settings, Error> {
        let mut changed = self.clone();
        changed.apply_file(path.as_ref())?;
        *self = changed;
        Ok(self)
    }

    fn apply_file(&mut self, path: &Path) -> Result<(), Error> {
        let path = std::path::absolute(path).map_err(|cause| Origin::File(path.into()).error(cause.to_string()))?;
        let text = file::read(&path).map_err(|cause| Origin::File(path.clone()).error(cause))?;
        syntax::items(&path, &text)?.into_iter().try_for_each(|item| match item {
            Item::Setting(given) if given.table.as_deref() == Some(HEADING) => {
                self.headed.push(given.origin.clone());
                let mistake = self.apply(Assignment { table: None, ..given }).err();
                self.skipped.extend(mistake);
                Ok(())
            }
            Item::Setting(given) => self.apply(given),
            Item::Cost(keys, origin) => self.apply_cost(&keys, origin),
        })
    }

    fn apply_variable(&mut self, variable: &str, value: &OsStr) -> Result<(), Error> {
        let name = variable.strip_prefix(PREFIX).filter(|name| variable != FILE_VARIABLE && !name.starts_with("TEST_"));
        let Some(name) = name else { return Ok(()) };
        let origin = Origin::Variable(variable.into());
        let value = value.to_str().ok_or_else(|| origin.error("its value is not UTF-8"))?;
        let (table, name) = name.split_once("__").map_or((None, name), |(table, name)| (Some(table), name));
        self.apply(Assignment::new(table, name, Raw::One(value.into()), origin))
    }
}

/// A relative folder would depend on the working directory, so it counts as unset.
fn user_folder(variables: &Variables) -> Option<PathBuf> {
    let folder = |name: &str| variables.get(OsStr::new(name)).map(PathBuf::from).filter(|path| path.is_absolute());
    let config = folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config")))?;
    Some(config.join("laneway"))
}
