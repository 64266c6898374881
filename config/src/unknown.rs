//! Names that belong to nothing here. A slip is an error, and what may be meant for another host is a warning.

use std::collections::{BTreeMap, HashSet};

use crate::assignment::{Assignment, canonical};
use crate::error::{Error, quoted};
use crate::route::{FAMILIES, OPERATIONS};
use crate::spelling::{FROM_UCX, is_ucx, near_miss, plugin_advice, plugins_meant};
use crate::{Settings, declared, subnets, syntax};

/// What does not keep a context from opening.
#[derive(Default)]
struct Findings {
    /// What no host could make sense of.
    mistakes: Vec<Error>,
    /// What may be meant for another host.
    doubts: Vec<Error>,
}

#[doc(hidden)]
impl Settings {
    /// Checks every use of a plugin's name against those that are `known`, and returns warnings.
    pub fn check_plugins(&self, known: &[&str]) -> Result<Vec<String>, Error> {
        let Findings { mistakes, doubts } = self.findings(known)?;
        Ok(mistakes.iter().chain(&doubts).map(Error::to_string).collect())
    }

    /// Fails with the first of those warnings that would be one on every host.
    pub fn check_strictly(&self, known: &[&str]) -> Result<(), Error> {
        self.findings(known)?.mistakes.into_iter().next().map_or(Ok(()), Err)
    }

    fn findings(&self, known: &[&str]) -> Result<Findings, Error> {
        let known: Vec<String> = known.iter().map(|name| canonical(name)).collect();
        let known: Vec<&str> = known.iter().map(String::as_str).collect();

        let mut found = Findings { mistakes: self.skipped.clone(), doubts: Vec::new() };
        let transports = self.check_transports(&known).map(|doubts| found.doubts = doubts);
        for (name, checked) in [("transports", transports), ("route", self.check_route(&known))] {
            match checked {
                Err(mistake) if self.headed.contains(self.origin(name)) => found.mistakes.push(mistake),
                checked => checked?,
            }
        }
        found.mistakes.extend(self.check_subnets().err());
        self.check_unclaimed(&known, &mut found)?;

        let mut warned_of = HashSet::new();
        for cost in self.costs.iter().filter(|cost| !known.contains(&cost.plugin.as_str())) {
            let problem = cost.origin.error(format!("in a cost, {}", no_plugin(&cost.plugin, &known)));
            if near_miss(&cost.plugin, &known).is_some() {
                return Err(problem);
            }
            found.doubts.extend(warned_of.insert(&cost.plugin).then_some(problem));
        }
        let later = "costs from a later Laneway are ignored; run `laneway tune` again";
        found.doubts.extend(self.later_cost.iter().map(|origin| origin.error(later)));
        Ok(found)
    }

    fn check_route(&self, known: &[&str]) -> Result<(), Error> {
        let forced = self.route().and_then(|route| route.transport.as_deref());
        let Some(name) = forced.filter(|name| !known.contains(name)) else { return Ok(()) };
        let advice = plugin_advice(name, &[known, &OPERATIONS, &FAMILIES, &["auto"]].concat());
        Err(self.origin("route").error(format!("in route, no plugin or operation is named {}; {advice}", quoted(name))))
    }

    fn check_transports(&self, known: &[&str]) -> Result<Vec<Error>, Error> {
        let origin = self.origin("transports");
        let missing: Vec<_> = self.transports().allowed().filter(|name| !known.contains(name)).collect();
        let problem = |name| origin.error(format!("in transports, {}", no_plugin(name, known)));
        match missing.first() {
            // UCX has many transports that have no plugin, and lists name them freely.
            None if origin.is_ucx() => Ok(Vec::new()),
            Some(_) if origin.is_ucx() => {
                Ok(vec![origin.error(format!("no plugin here is named {}", missing.join(" or ")))])
            }
            Some(name) => Err(problem(name)),
            None => {
                let denied = self.transports().denied().filter(|&name| name != "*" && !known.contains(&name));
                Ok(denied.map(problem).collect())
            }
        }
    }

    fn check_subnets(&self) -> Result<(), Error> {
        let mut names = self.devices().allowed().chain(self.devices().denied());
        let Some(name) = names.find(|name| subnets::is_mistyped(name)) else { return Ok(()) };
        let text = format!("in devices, {} is no subnet; write one as 10.0.0.0/8 or fd00::/8", quoted(name));
        Err(self.origin("devices").error(text))
    }

    /// Looks at the variables and the tables that no plugin here claims.
    fn check_unclaimed(&self, known: &[&str], found: &mut Findings) -> Result<(), Error> {
        let unclaimed = |given: &&Assignment| known.iter().all(|plugin| given.name_within(plugin).is_none());
        let mut tables = BTreeMap::<&str, Vec<_>>::new();
        for given in self.for_plugins.iter().filter(|given| !given.origin.is_ucx()).filter(unclaimed) {
            match &given.table {
                Some(table) => tables.entry(table).or_default().push(given),
                None => found.doubts.push(stray_variable(given, known)?),
            }
        }
        for (table, lines) in tables {
            let is_misplaced = |given: &&Assignment| is_of_the_core(&given.name) || is_ucx(&given.name);
            let list = if lines.iter().all(is_misplaced) { &mut found.mistakes } else { &mut found.doubts };
            list.push(stray_table(table, &lines, known)?);
        }
        Ok(())
    }
}

fn is_of_the_core(name: &str) -> bool {
    declared::CORE.iter().any(|setting| setting.name == name)
}

/// The warning for a table of at least one line, unless it is an error.
fn stray_table(table: &str, lines: &[&Assignment], known: &[&str]) -> Result<Error, Error> {
    let origin = &lines[0].origin;
    if near_miss(table, known).is_some() {
        return Err(origin.error(no_plugin(table, known)));
    }
    if is_of_the_core(table) {
        return Err(origin.error(format!("{table} is a setting, not a table; write {table} = VALUE")));
    }
    let names = || lines.iter().map(|given| given.name.as_str());
    let (misplaced, meant) = (Vec::from_iter(names().filter(|name| is_of_the_core(name))), plugins_meant(table, known));
    let remedy = if !misplaced.is_empty() {
        format!("; move {} above the first table", misplaced.join(", "))
    } else if names().any(is_ucx) {
        format!("; {FROM_UCX}")
    } else if !meant.is_empty() {
        format!("; did you mean [{}]?", meant.join("] and ["))
    } else if near_miss(table, &[syntax::COST]).is_some() {
        "; did you mean [[cost]]?".into()
    } else {
        String::new()
    };
    Ok(origin.error(format!("no plugin here is named {}; its table is ignored{remedy}", quoted(table))))
}

/// The warning for a variable, unless it is an error.
fn stray_variable(given: &Assignment, known: &[&str]) -> Result<Error, Error> {
    let Some(meant) = variable_meant(&given.name, known) else {
        return Ok(given.origin.error("no setting or plugin here has this name; it is ignored"));
    };
    let meant = meant.to_ascii_uppercase();
    Err(given.origin.error(format!("no such setting; did you mean LANEWAY_{}?", meant.escape_debug())))
}

fn no_plugin(name: &str, known: &[&str]) -> String {
    format!("no plugin is named {}; {}", quoted(name), plugin_advice(name, known))
}

/// The variable of which `name` is a slip: one of the core's, or the same with a known plugin at its start.
fn variable_meant(name: &str, known: &[&str]) -> Option<String> {
    let with_plugin = |(at, _)| Some(format!("{}{}", near_miss(&name[..at], known)?, &name[at..]));
    let of_the_core = near_miss(name, &[&declared::names()[..], &["config"]].concat());
    of_the_core.map(String::from).or_else(|| name.match_indices('_').find_map(with_plugin))
}
