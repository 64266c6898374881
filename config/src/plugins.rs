//! Plugins' settings, which can be read only once the plugins are known.

use laneway_plugin_api::{Setting, SettingKind, Value};

use crate::assignment::{Assignment, Raw, canonical};
use crate::error::{Error, Origin, quoted};
use crate::spelling::advice;
use crate::{SettingInfo, Settings, declared, forms};

fn parse(setting: &Setting, text: &str) -> Result<Value, &'static str> {
    let (number, last) = match setting.kind {
        SettingKind::Switch | SettingKind::Count if setting.default == "auto" && text.eq_ignore_ascii_case("auto") => {
            return Ok(Value { text: "auto".into(), ..Value::default() });
        }
        SettingKind::Switch => (forms::switch(text)?.into(), 0),
        SettingKind::Count => (forms::count(text)?, 0),
        SettingKind::Size => (forms::size(text)?, 0),
        SettingKind::Duration => (forms::nanoseconds(text)?, 0),
        SettingKind::Ports => forms::ports(text).map(|(first, last)| (first.into(), last.into()))?,
        _ => return Ok(Value { text: text.into(), ..Value::default() }),
    };
    Ok(Value { number, last, text: String::new() })
}

/// The kind's name, and the value in its usual form.
fn show(kind: SettingKind, value: &Value) -> (&'static str, String) {
    match kind {
        SettingKind::Switch if value.text == "auto" => ("switch", value.text.clone()),
        SettingKind::Count if value.text == "auto" => ("count", value.text.clone()),
        SettingKind::Switch => ("switch", forms::show_switch(value.number != 0).into()),
        SettingKind::Count => ("count", value.number.to_string()),
        SettingKind::Size => ("size", forms::show_size(value.number)),
        SettingKind::Duration => ("time", forms::show_time(value.number)),
        SettingKind::Ports => ("ports", forms::show_ports((value.number as u16, value.last as u16))),
        _ => ("text", value.text.clone()),
    }
}

#[doc(hidden)]
impl Settings {
    /// A value for each setting that `plugin` declares, in order. Any other name in its table is an error.
    pub fn plugin_values(&self, plugin: &str, declared: &[Setting]) -> Result<Vec<Value>, Error> {
        let plugin = canonical(plugin);
        let default = |setting: &Setting| {
            let value = Raw::One(setting.default.to_string());
            Assignment::new(Some(&plugin), &setting.name, value, Origin::Default).read(|text| parse(setting, text))
        };
        let mut values = declared.iter().map(default).collect::<Result<Vec<_>, _>>()?;
        for given in &self.for_plugins {
            let Some(name) = given.name_within(&plugin) else { continue };
            let found = declared.iter().zip(&mut values).find(|(setting, _)| canonical(&setting.name) == name);
            match found {
                Some((setting, value)) => *value = given.read(|text| parse(setting, text))?,
                None if given.origin.is_ucx() => {}
                None => return Err(undeclared(given, &plugin, name, declared)),
            }
        }
        Ok(values)
    }

    /// Each setting that `plugin` declares.
    pub fn describe_plugin(&self, plugin: &str, declared: &[Setting]) -> Result<Vec<SettingInfo>, Error> {
        let values = self.plugin_values(plugin, declared)?;
        let defaults = Settings::default().plugin_values(plugin, declared)?;
        let plugin = canonical(plugin);
        let info = |(setting, (value, default)): (&Setting, (Value, Value))| {
            let name = canonical(&setting.name);
            let given = self.for_plugins.iter().rfind(|given| given.name_within(&plugin) == Some(&name));
            let ((kind, value), (_, default)) = (show(setting.kind, &value), show(setting.kind, &default));
            let origin = given.map(|it| it.origin.to_string());
            SettingInfo { name, kind, value, default, origin, help: setting.help.to_string() }
        };
        Ok(declared.iter().zip(values.into_iter().zip(defaults)).map(info).collect())
    }
}

impl Assignment {
    /// The setting's name, if this is in the plugin's table.
    pub(crate) fn name_within(&self, plugin: &str) -> Option<&str> {
        match &self.table {
            Some(table) => (table == plugin).then_some(&self.name),
            None => self.name.strip_prefix(plugin)?.strip_prefix('_'),
        }
    }
}

fn undeclared(given: &Assignment, plugin: &str, name: &str, declared: &[Setting]) -> Error {
    let remedy = if declared::names().contains(&name) && matches!(given.origin, Origin::Line(..)) {
        "move it above the first table".into()
    } else {
        advice(name, &declared.iter().map(|setting| &*setting.name).collect::<Vec<_>>())
    };
    given.origin.error(format!("{plugin} has no setting named {}; {remedy}", quoted(name)))
}
