//! Settings as they are shown to an operator.

use std::fmt;

use crate::Settings;
use crate::declared::CORE;
use crate::error::Origin;
use crate::values::Secret;

/// A setting, with its value and where that came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SettingInfo {
    /// Its name, without its plugin's.
    pub name: String,
    /// The form of its values, such as `size`.
    pub kind: &'static str,
    /// Its value, in one form however it was typed. A secret reads `(hidden)`.
    pub value: String,
    /// Its default, likewise.
    pub default: String,
    /// The file and line, or the variable, that set it. It is `None` if nothing did.
    pub origin: Option<String>,
    /// What it does, in Markdown.
    pub help: String,
}

/// Its line, as a file holds it. A secret's is a comment.
impl fmt::Display for SettingInfo {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let is_hidden = self.kind == Secret::KIND && self.value == Secret::HIDDEN;
        let is_plain = self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let name = if is_plain { self.name.clone() } else { crate::forms::show_string(&self.name) };
        write!(out, "{}{name} = {}", if is_hidden { "# " } else { "" }, crate::forms::show_string(&self.value))
    }
}

impl Settings {
    /// Each of the core's settings. A context lists each plugin's with that plugin.
    pub fn describe(&self) -> Vec<SettingInfo> {
        let defaults = Settings::default();
        let infos = CORE.iter().map(|setting| SettingInfo {
            name: setting.name.into(),
            kind: setting.kind,
            value: (setting.show)(self),
            default: (setting.show)(&defaults),
            origin: self.origins.get(setting.name).map(Origin::to_string),
            help: setting.help.into(),
        });
        infos.collect()
    }
}
