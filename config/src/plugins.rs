//! Plugins' settings, which can be read only once the plugins are known.

use std::collections::HashSet;

use crate::assignment::{Assignment, Raw, canonical};
use crate::error::{Error, Origin, quoted};
use crate::route::OPERATIONS;
use crate::spelling::{advice, near_miss};
use crate::{SettingInfo, Settings, declared, forms};

/// How a plugin's setting is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Any text.
    Text,
    /// On or off.
    Switch,
    /// A whole number.
    Count,
    /// Bytes, such as `8KiB`.
    Size,
    /// A time, such as `100ms`.
    Duration,
    /// A port or a range of ports, such as `5000-5100`.
    Ports,
}

/// A setting that a plugin has.
#[derive(Clone, Copy, Debug)]
pub struct Declared<'a> {
    /// Its name, in lower case with underscores.
    pub name: &'a str,
    /// How it is read.
    pub kind: Kind,
    /// Its default, as an operator would type it.
    pub default: &'a str,
}

/// The value of a plugin's setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value {
    /// A switch (0 or 1), a count, bytes, nanoseconds, or the first port of a range.
    pub number: u64,
    /// The last port of a range.
    pub last: u64,
    /// The text of a [`Kind::Text`].
    pub text: String,
}

impl Kind {
    fn parse(self, text: &str) -> Result<Value, &'static str> {
        let (number, last) = match self {
            Kind::Text => return Ok(Value { text: text.into(), ..Value::default() }),
            Kind::Switch => (forms::switch(text)?.into(), 0),
            Kind::Count => (forms::count(text)?, 0),
            Kind::Size => (forms::size(text)?, 0),
            Kind::Duration => (forms::nanoseconds(text)?, 0),
            Kind::Ports => forms::ports(text).map(|(first, last)| (first.into(), last.into()))?,
        };
        Ok(Value { number, last, text: String::new() })
    }

    /// Its name, and a value in its usual form.
    fn show(self, value: &Value) -> (&'static str, String) {
        match self {
            Kind::Text => ("text", value.text.clone()),
            Kind::Switch => ("switch", forms::show_switch(value.number != 0).into()),
            Kind::Count => ("count", value.number.to_string()),
            Kind::Size => ("size", forms::show_size(value.number)),
            Kind::Duration => ("time", forms::show_time(value.number)),
            Kind::Ports => ("ports", forms::show_ports((value.number as u16, value.last as u16))),
        }
    }
}

impl Settings {
    /// A value for each setting that `plugin` declares, in order. Any other name in its table is an error.
    pub fn plugin_values(&self, plugin: &str, declared: &[Declared<'_>]) -> Result<Vec<Value>, Error> {
        let plugin = canonical(plugin);
        let default = |setting: &Declared| {
            let given = Assignment::new(Some(&plugin), setting.name, Raw::One(setting.default.into()), Origin::Default);
            given.read(|text| setting.kind.parse(text))
        };
        let mut values = declared.iter().map(default).collect::<Result<Vec<_>, _>>()?;
        for given in &self.for_plugins {
            let Some(name) = given.name_within(&plugin) else { continue };
            let found = declared.iter().zip(&mut values).find(|(setting, _)| canonical(setting.name) == name);
            match found {
                Some((setting, value)) => *value = given.read(|text| setting.kind.parse(text))?,
                None if given.origin.is_ucx() => {}
                None => return Err(undeclared(given, &plugin, name, declared)),
            }
        }
        Ok(values)
    }

    /// Each setting that `plugin` declares, with no `help` yet.
    pub fn describe_plugin(&self, plugin: &str, declared: &[Declared<'_>]) -> Result<Vec<SettingInfo>, Error> {
        let (values, defaults) =
            (self.plugin_values(plugin, declared)?, Settings::default().plugin_values(plugin, declared)?);
        let plugin = canonical(plugin);
        let info = |(setting, (value, default)): (&Declared, (Value, Value))| {
            let name = canonical(setting.name);
            let given = self.for_plugins.iter().rfind(|given| given.name_within(&plugin) == Some(&name));
            let ((kind, value), (_, default)) = (setting.kind.show(&value), setting.kind.show(&default));
            SettingInfo {
                name,
                kind,
                value,
                default,
                origin: given.map(|it| it.origin.to_string()),
                help: String::new(),
            }
        };
        Ok(declared.iter().zip(values.into_iter().zip(defaults)).map(info).collect())
    }

    /// Checks every use of a plugin's name against those that are `known`, and returns warnings.
    ///
    /// Asking for an unknown plugin is an error, and so is a table or a variable that is nearly a real one. Other
    /// unknown names are warnings, since one file may serve hosts with different plugins.
    pub fn check_plugins(&self, known: &[&str]) -> Result<Vec<String>, Error> {
        let known: Vec<String> = known.iter().map(|name| canonical(name)).collect();
        let known: Vec<&str> = known.iter().map(String::as_str).collect();

        let mut warnings = self.check_transports(&known)?;
        let forced = self.route().and_then(|route| route.transport.as_deref());
        if let Some(name) = forced.filter(|name| !known.contains(name)) {
            let advice = advice(name, &[&known[..], &OPERATIONS, &["auto"]].concat());
            let text = format!("in route, no plugin or operation is named {}; {advice}", quoted(name));
            return Err(self.origin("route").error(text));
        }

        let mut warned_of = HashSet::new();
        let unclaimed = |given: &&Assignment| known.iter().all(|plugin| given.name_within(plugin).is_none());
        for given in self.for_plugins.iter().filter(|given| !given.origin.is_ucx()).filter(unclaimed) {
            let origin = &given.origin;
            match given.table.as_deref() {
                Some(table) if near_miss(table, &known).is_some() => return Err(origin.error(no_plugin(table, &known))),
                Some(table) if declared::names().contains(&table) => {
                    return Err(origin.error(format!("{table} is a setting, not a table; write {table} = VALUE")));
                }
                Some(table) if warned_of.insert(table) => {
                    warnings.push(format!("{origin}: no plugin here is named {}; its table is ignored", quoted(table)));
                }
                Some(_) => {}
                None => match variable_meant(&given.name, &known)
                    .map(|meant| meant.to_ascii_uppercase().escape_debug().to_string())
                {
                    Some(meant) => return Err(origin.error(format!("no such setting; did you mean LANEWAY_{meant}?"))),
                    None => warnings.push(format!("{origin}: no setting or plugin here has this name; it is ignored")),
                },
            }
        }
        for cost in self.costs.iter().filter(|cost| !known.contains(&cost.plugin.as_str())) {
            let problem = cost.origin.error(format!("in a cost, {}", no_plugin(&cost.plugin, &known)));
            if near_miss(&cost.plugin, &known).is_some() {
                return Err(problem);
            }
            warnings.extend(warned_of.insert(&cost.plugin).then(|| problem.to_string()));
        }
        let later = |origin| format!("{origin}: costs from a later Laneway are ignored; run `laneway tune` again");
        warnings.extend(self.later_cost.iter().map(later));
        Ok(warnings)
    }

    fn check_transports(&self, known: &[&str]) -> Result<Vec<String>, Error> {
        let origin = self.origin("transports");
        let missing: Vec<_> = self.transports().allowed().filter(|name| !known.contains(name)).collect();
        let problem = |name| origin.error(format!("in transports, {}", no_plugin(name, known)));
        match missing.first() {
            // UCX has many transports that have no plugin, and lists name them freely.
            None if origin.is_ucx() => Ok(Vec::new()),
            Some(_) if origin.is_ucx() => {
                Ok(vec![format!("{origin}: no plugin here is named {}", missing.join(" or "))])
            }
            Some(name) => Err(problem(name)),
            None => {
                let denied = self.transports().denied().filter(|&name| name != "*" && !known.contains(&name));
                Ok(denied.map(|name| problem(name).to_string()).collect())
            }
        }
    }
}

fn no_plugin(name: &str, known: &[&str]) -> String {
    format!("no plugin is named {}; {}", quoted(name), advice(name, known))
}

impl Assignment {
    /// The setting's name, if this is in the plugin's table.
    fn name_within(&self, plugin: &str) -> Option<&str> {
        match &self.table {
            Some(table) => (table == plugin).then_some(&self.name),
            None => self.name.strip_prefix(plugin)?.strip_prefix('_'),
        }
    }
}

fn undeclared(given: &Assignment, plugin: &str, name: &str, declared: &[Declared<'_>]) -> Error {
    let remedy = if declared::names().contains(&name) && matches!(given.origin, Origin::Line(..)) {
        "move it above the first table".into()
    } else {
        advice(name, &declared.iter().map(|setting| setting.name).collect::<Vec<_>>())
    };
    given.origin.error(format!("{plugin} has no setting named {}; {remedy}", quoted(name)))
}

/// The variable of which `name` is a slip: one of the core's, or the same with a known plugin at its start.
fn variable_meant(name: &str, known: &[&str]) -> Option<String> {
    let with_plugin = |(at, _)| Some(format!("{}{}", near_miss(&name[..at], known)?, &name[at..]));
    let of_the_core = near_miss(name, &[&declared::names()[..], &["config"]].concat());
    of_the_core.map(String::from).or_else(|| name.match_indices('_').find_map(with_plugin))
}
