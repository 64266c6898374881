//! Settings that a plugin declares, and the values that its host parses for it.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::abi::{Bytes, RawSetting, RawValue};

/// How the host reads a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingKind {
    /// Any text.
    Text = 0,
    /// On or off.
    Switch = 1,
    /// A whole number.
    Count = 2,
    /// Bytes, such as `8KiB`.
    Size = 3,
    /// A time, such as `100ms`.
    Duration = 4,
    /// A port or a range of ports, such as `5000-5100`.
    Ports = 5,
}

/// A setting in a plugin's table of the config file. `LANEWAY_PLUGIN_NAME` sets it too.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// Its name, in lower case with underscores.
    pub name: Cow<'static, str>,
    /// How it is read.
    pub kind: SettingKind,
    /// Its default, as an operator would type it.
    pub default: Cow<'static, str>,
    /// One sentence on what it does.
    pub help: Cow<'static, str>,
}

impl Setting {
    /// Declares a setting.
    pub const fn new(name: &'static str, kind: SettingKind, default: &'static str, help: &'static str) -> Setting {
        Setting { name: Cow::Borrowed(name), kind, default: Cow::Borrowed(default), help: Cow::Borrowed(help) }
    }

    pub(crate) fn to_raw(&self) -> RawSetting {
        let [name, default, help] = [&self.name, &self.default, &self.help].map(|text| Bytes::new(text.as_bytes()));
        RawSetting { name, kind: self.kind as u32, default, help }
    }

    /// # Safety
    /// The texts must be valid during the call.
    pub(crate) unsafe fn from_raw(raw: &RawSetting) -> Setting {
        use SettingKind::*;
        let kind = [Switch, Count, Size, Duration, Ports].into_iter().find(|&kind| kind as u32 == raw.kind);
        // SAFETY: the caller vouches for the texts.
        let [name, default, help] = [raw.name, raw.default, raw.help].map(|text| unsafe { text.to_text() }.into());
        Setting { name, kind: kind.unwrap_or(Text), default, help }
    }
}

/// One parsed setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value {
    /// A switch (0 or 1), a count, bytes, nanoseconds, or the first port of a range.
    pub number: u64,
    /// The last port of a range.
    pub last: u64,
    /// The text of a [`SettingKind::Text`]. A switch or a count whose default is `auto` takes that word, and has it here.
    pub text: String,
}

impl Value {
    pub(crate) fn to_raw(&self) -> RawValue {
        RawValue { number: self.number, last: self.last, text: Bytes::new(self.text.as_bytes()) }
    }
}

/// A plugin's settings, by name. A name that was never declared reads as zero or empty.
#[derive(Debug)]
pub struct Values {
    pub(crate) declared: &'static [Setting],
    pub(crate) values: Vec<Value>,
    pub(crate) is_named: bool,
}

impl Values {
    /// Whether the setting `transports` names the plugin. If not, the host uses none of its
    /// [opt-in](crate::DeviceFlags::OPT_IN) devices, which it therefore need not look for.
    pub fn is_named(&self) -> bool {
        self.is_named
    }

    fn get(&self, name: &str) -> Option<&Value> {
        self.declared.iter().zip(&self.values).find_map(|(setting, value)| (setting.name == name).then_some(value))
    }

    /// A [`SettingKind::Count`], or a [`SettingKind::Size`] in bytes.
    pub fn number(&self, name: &str) -> u64 {
        self.get(name).map_or(0, |value| value.number)
    }

    /// A [`SettingKind::Switch`].
    pub fn switch(&self, name: &str) -> bool {
        self.number(name) != 0
    }

    /// A [`SettingKind::Duration`].
    pub fn duration(&self, name: &str) -> Duration {
        Duration::from_nanos(self.number(name))
    }

    /// A [`SettingKind::Ports`].
    pub fn ports(&self, name: &str) -> RangeInclusive<u16> {
        self.get(name).map_or(0..=0, |value| value.number as u16..=value.last as u16)
    }

    /// A [`SettingKind::Text`].
    pub fn text(&self, name: &str) -> &str {
        self.get(name).map_or("", |value| &value.text)
    }
}
