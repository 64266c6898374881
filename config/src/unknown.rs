//! Names that belong to no plugin here. A slip is an error, and what may be meant for another host is a warning.

use std::collections::HashSet;

use crate::assignment::{Assignment, canonical};
use crate::error::{Error, quoted};
use crate::route::{FAMILIES, OPERATIONS};
use crate::spelling::{advice, near_miss};
use crate::{Settings, declared};

#[doc(hidden)]
impl Settings {
    /// Checks every use of a plugin's name against those that are `known`, and returns warnings.
    pub fn check_plugins(&self, known: &[&str]) -> Result<Vec<String>, Error> {
        let known: Vec<String> = known.iter().map(|name| canonical(name)).collect();
        let known: Vec<&str> = known.iter().map(String::as_str).collect();

        let mut warnings = self.check_transports(&known)?;
        self.check_route(&known)?;
        let mut warned_of = HashSet::new();
        let unclaimed = |given: &&Assignment| known.iter().all(|plugin| given.name_within(plugin).is_none());
        for given in self.for_plugins.iter().filter(|given| !given.origin.is_ucx()).filter(unclaimed) {
            if given.table.as_ref().is_none_or(|table| warned_of.insert(table)) {
                warnings.push(warning(given, &known)?);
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

    fn check_route(&self, known: &[&str]) -> Result<(), Error> {
        let forced = self.route().and_then(|route| route.transport.as_deref());
        let Some(name) = forced.filter(|name| !known.contains(name)) else { return Ok(()) };
        let advice = advice(name, &[known, &OPERATIONS, &FAMILIES, &["auto"]].concat());
        Err(self.origin("route").error(format!("in route, no plugin or operation is named {}; {advice}", quoted(name))))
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

/// What to say of a value that no plugin here claims.
fn warning(given: &Assignment, known: &[&str]) -> Result<String, Error> {
    let origin = &given.origin;
    match given.table.as_deref() {
        Some(table) if near_miss(table, known).is_some() => Err(origin.error(no_plugin(table, known))),
        Some(table) if declared::names().contains(&table) => {
            Err(origin.error(format!("{table} is a setting, not a table; write {table} = VALUE")))
        }
        Some(table) => Ok(format!("{origin}: no plugin here is named {}; its table is ignored", quoted(table))),
        None => match variable_meant(&given.name, known).map(|meant| meant.to_ascii_uppercase()) {
            Some(meant) => {
                Err(origin.error(format!("no such setting; did you mean LANEWAY_{}?", meant.escape_debug())))
            }
            None => Ok(format!("{origin}: no setting or plugin here has this name; it is ignored")),
        },
    }
}

fn no_plugin(name: &str, known: &[&str]) -> String {
    format!("no plugin is named {}; {}", quoted(name), advice(name, known))
}

/// The variable of which `name` is a slip: one of the core's, or the same with a known plugin at its start.
fn variable_meant(name: &str, known: &[&str]) -> Option<String> {
    let with_plugin = |(at, _)| Some(format!("{}{}", near_miss(&name[..at], known)?, &name[at..]));
    let of_the_core = near_miss(name, &[&declared::names()[..], &["config"]].concat());
    of_the_core.map(String::from).or_else(|| name.match_indices('_').find_map(with_plugin))
}
