//! Turns settings, ours or theirs, into our flags.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use clap::Arg;

use super::flags::{Action, MODEL, Rule, rules};
use super::words::{Arity, Setting};

const LISTS: [&str; 5] =
    ["--served-model-name", "--api-key", "--allowed-origins", "--ignore-patterns", "--cudagraph-capture-sizes"];

pub struct Translation<'a> {
    /// `plan` or `serve`.
    command: &'a clap::Command,
    /// Our flags, in order. An unknown flag is kept too, for clap to refuse.
    pub settings: Vec<Setting>,
    /// Lines for the log.
    pub notes: Vec<String>,
}

impl<'a> Translation<'a> {
    pub fn new(command: &'a clap::Command) -> Self {
        Self { command, settings: Vec::new(), notes: Vec::new() }
    }

    pub fn arity(&self, flag: &str) -> Arity {
        let ours = self.argument(flag).map(|argument| argument.get_action().takes_values());
        match ours.or(rules(flag).next().map(|rule| rule.takes_value)) {
            _ if flag == "--lora-modules" => Arity::Pairs,
            _ if LISTS.contains(&flag) => Arity::List,
            Some(true) => Arity::One,
            Some(false) | None => Arity::Switch,
        }
    }

    /// Whether the command has a use for the flag. `plan` has none for those that only concern a server.
    pub fn takes(&self, flag: &str) -> bool {
        self.targets(flag).iter().all(|target| target == MODEL || self.argument(target).is_some())
    }

    /// Whether something has already set what the flag would.
    pub fn has(&self, flag: &str) -> bool {
        self.targets(flag).iter().any(|target| self.settings.iter().any(|setting| setting.flag == *target))
    }

    pub fn add(&mut self, setting: Setting) -> Result<()> {
        let setting = self.without_truth_value(setting);
        let Setting { origin, flag, values } = &setting;
        let Some(rule) = rules(flag).find(|rule| rule.matches(setting.text())) else {
            match flag.strip_prefix("--no-").map(|name| format!("--{name}")) {
                Some(switch) if self.is_switch(&switch) => self.notes.push(format!("{origin} changes nothing")),
                _ => self.settings.push(Setting { flag: self.spelling(flag), ..setting }),
            }
            return Ok(());
        };
        let subject = match setting.text() {
            value if !value.is_empty() && rules(flag).any(Rule::lists_values) => format!("{origin} ({value})"),
            _ => origin.clone(),
        };
        if let Action::Refuse(reason) = rule.action {
            bail!("{subject} is not supported: {reason}");
        }
        ensure!(!rule.takes_value || !values.is_empty(), "{origin} needs a value");
        ensure!(rule.takes_value || values.is_empty(), "{origin} takes no value but true or false");
        ensure!(self.takes(flag), "{origin} is for `shardwright serve`");
        match rule.action {
            Action::Alias(ours) => self.settings.push(Setting { flag: ours.to_owned(), ..setting }),
            Action::Set(ours, value) => {
                let values = Vec::from_iter(value.map(OsString::from));
                self.settings.push(Setting { flag: ours.to_owned(), values, ..setting });
            }
            Action::Unset(ours) => self.settings.retain(|earlier| earlier.flag != ours),
            Action::Accept(reason) | Action::Refuse(reason) => {
                self.notes.push(format!("{subject} changes nothing: {reason}"));
            }
        }
        Ok(())
    }

    /// A variable may be meant for another program, so the value of one that changes nothing is not checked.
    pub fn add_variable(&mut self, variable: Setting) -> Result<()> {
        let mut variable = self.without_truth_value(variable);
        if rules(&variable.flag)
            .next()
            .is_some_and(|rule| !rule.takes_value && matches!(rule.action, Action::Accept(_)))
        {
            variable.values.clear();
        }
        self.add(variable)
    }

    /// A variable or a file gives a switch as `true` or `false`.
    fn without_truth_value(&self, setting: Setting) -> Setting {
        let flag = match setting.text().to_lowercase().as_str() {
            _ if !self.is_switch(&setting.flag) => return setting,
            "true" | "1" => setting.flag,
            "false" | "0" => match setting.flag.strip_prefix("--no-") {
                Some(name) => format!("--{name}"),
                None => setting.flag.replacen("--", "--no-", 1),
            },
            _ => return setting,
        };
        Setting { origin: format!("{} ({})", setting.origin, setting.values[0].display()), flag, values: Vec::new() }
    }

    fn is_switch(&self, flag: &str) -> bool {
        self.arity(flag) == Arity::Switch && (self.argument(flag).is_some() || rules(flag).next().is_some())
    }

    /// The flags of ours that `flag` can set.
    fn targets(&self, flag: &str) -> Vec<String> {
        match rules(flag).next() {
            Some(_) if self.argument(flag).is_none() => rules(flag).filter_map(Rule::target).map(Into::into).collect(),
            _ => vec![self.spelling(flag)],
        }
    }

    /// The main name of a flag of ours that has several.
    fn spelling(&self, flag: &str) -> String {
        self.argument(flag).and_then(Arg::get_long).map_or_else(|| flag.to_owned(), |name| format!("--{name}"))
    }

    fn argument(&self, flag: &str) -> Option<&'a Arg> {
        let name = flag.strip_prefix("--")?;
        self.command
            .get_arguments()
            .find(|each| each.get_long_and_visible_aliases().unwrap_or_default().contains(&name))
    }
}
