//! Reads the command line, which may be one that was written for vLLM or TGI.
//!
//! Their flags and variables are translated into ours before clap sees them, so `--help` lists only ours.

mod config_file;
mod flags;
#[cfg(test)]
mod tests;
mod translation;
mod variables;
mod words;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};

use crate::cli::Command;
use flags::MODEL;
use translation::Translation;
use variables::{Environment, KEYS, MODEL_ID};
use words::{Arity, Setting};

/// The command, and the lines for the log that say what became of the other servers' settings.
pub fn parse(words: &[OsString], environment: &Environment) -> Result<(Command, Vec<String>), clap::Error> {
    let program = Command::command();
    let subcommand = words.get(1).filter(|name| *name == "serve" || *name == "plan");
    let Some(subcommand) = subcommand.and_then(|name| program.find_subcommand(name)) else {
        return Ok((Command::try_parse_from(words)?, Vec::new()));
    };
    let (start, rest) = words.split_at(2);
    let mut translation = Translation::new(subcommand);
    let arity = |flag: &str| if flag == config_file::FLAG { Arity::One } else { translation.arity(flag) };
    let (mut given, mut positionals) = words::split(rest, arity);
    if let Some(help) = given.iter().find(|setting| ["-h", "--help"].contains(&setting.flag.as_str())) {
        return Ok((Command::try_parse_from([start, &help.words()].concat())?, Vec::new()));
    }
    let refusal = |error: anyhow::Error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n"));
    if positionals.is_empty() {
        positionals.extend(model_after_list(&mut given, environment).map_err(refusal)?);
    }
    translate(&mut translation, given, positionals.is_empty(), environment).map_err(refusal)?;

    let Translation { settings, mut notes, .. } = translation;
    let (mut models, settings): (Vec<_>, Vec<_>) = settings.into_iter().partition(|setting| setting.flag == MODEL);
    match models.pop() {
        Some(model) if positionals.is_empty() => positionals = model.values,
        Some(model) => notes.push(format!("{} changes nothing: the argument MODEL wins", model.origin)),
        None => {}
    }
    let flags = settings.iter().flat_map(Setting::words);
    let words = start.iter().cloned().chain(flags).chain(["--".into()]).chain(positionals);
    Ok((Command::try_parse_from(words).map_err(|error| with_origin(error, &settings))?, notes))
}

/// In `--served-model-name NAME MODEL`, with the model given nowhere else, the second word is not part of the list.
/// A variable or a file may give the model too, and then a key must not be taken for the model, nor a model for a key.
fn model_after_list(given: &mut [Setting], environment: &Environment) -> Result<Option<OsString>> {
    let has = |flag: &str| given.iter().any(|setting| setting.flag == flag);
    if has("--model") || has("--model-id") {
        return Ok(None);
    }
    let (has_file, variable) = (has(config_file::FLAG), variables::value(environment, MODEL_ID));
    let mut lists = Vec::from_iter(given.iter_mut().filter(|setting| setting.values.len() > 1));
    if let [list] = &mut lists[..]
        && let [_, last] = &list.values[..]
        && !has_file
        && variable.is_none_or(|model| match &*list.flag {
            // A key may have a slash, and the model's name is logged.
            "--api-key" => last == model || Path::new(last).is_dir(),
            _ => looks_like_model(last),
        })
    {
        return Ok(list.values.pop());
    }
    let mut keys = lists.iter().filter(|list| list.flag == "--api-key").flat_map(|list| list.values.iter().skip(1));
    ensure!(
        !(has_file || variable.is_some()) || !keys.any(|key| looks_like_model(key)),
        "a word after --api-key could be a key or the model; name the model before the flags, or with --model"
    );
    Ok(None)
}

/// A folder, or an id on the hub.
fn looks_like_model(word: &OsStr) -> bool {
    word.as_encoded_bytes().contains(&b'/') || Path::new(word).is_dir()
}

/// The command line wins over a file, and both over the variables.
fn translate(
    translation: &mut Translation,
    given: Vec<Setting>,
    lacks_model: bool,
    environment: &Environment,
) -> Result<()> {
    let (files, given): (Vec<_>, Vec<_>) = given.into_iter().partition(|setting| setting.flag == config_file::FLAG);
    let mut settings = Vec::new();
    for file in files {
        settings.extend(config_file::read(file.values.first().context("--config needs a file")?.as_ref())?);
    }
    settings.retain(|setting| given.iter().all(|other| other.flag != setting.flag));
    settings.extend(given);
    keep_last_keys(&mut settings, &mut translation.notes);
    let flags = Vec::from_iter(settings.iter().map(|setting| setting.flag.clone()));
    settings.into_iter().try_for_each(|setting| translation.add(setting))?;

    if translation.takes("--api-key") && !translation.has("--api-key") {
        add_key(translation, environment)?;
    }
    // The operator has decided all else about its pods.
    if translation.has("--plan") || translation.has("--plan-version") {
        return Ok(());
    }
    let is_by_variable = lacks_model && !translation.has(MODEL) && variables::value(environment, MODEL_ID).is_some();
    for variable in variables::settings(environment, is_by_variable || flags.iter().any(|flag| flag == "--model-id")) {
        let is_given = flags.contains(&variable.flag) || translation.has(&variable.flag);
        if !is_given && translation.takes(&variable.flag) {
            let (origin, count) = (variable.origin.clone(), translation.settings.len());
            translation.add_variable(variable)?;
            if let Some(ours) = translation.settings.get(count) {
                translation.notes.push(format!("{origin} sets {}", ours.flag));
            }
        }
    }
    Ok(())
}

/// As in vLLM, a later `--api-key` replaces an earlier one, whose keys must stop working.
fn keep_last_keys(settings: &mut Vec<Setting>, notes: &mut Vec<String>) {
    let is_key = |setting: &Setting| setting.flag == "--api-key";
    let last = settings.iter().rposition(is_key).unwrap_or(0);
    for earlier in settings.extract_if(..last, |setting| is_key(setting)) {
        notes.push(format!("{} changes nothing: a later --api-key replaces it", earlier.origin));
    }
}

/// Only one variable counts, so that a stray one cannot add a second key.
fn add_key(translation: &mut Translation, environment: &Environment) -> Result<()> {
    let mut is_found = false;
    for (name, key) in KEYS.into_iter().filter_map(|name| Some((name, environment.get(&OsString::from(name))?))) {
        let note = if is_found {
            "changes nothing: another variable gives the API key"
        } else if key.is_empty() && name == "VLLM_API_KEY" {
            "is empty, which vLLM too takes for no key"
        } else {
            // TGI admits nobody with an empty key, so that must not open the server. The server checks our own.
            ensure!(
                !key.is_empty() || name != "API_KEY",
                "the variable API_KEY is empty; unset it to serve without a key"
            );
            is_found = true;
            translation.add(Setting { origin: name.to_owned(), ..Setting::new("--api-key", vec![key.clone()]) })?;
            "sets --api-key"
        };
        translation.notes.push(format!("the variable {name} {note}"));
    }
    Ok(())
}

/// clap names our flag, which the user may never have written.
fn with_origin(mut error: clap::Error, settings: &[Setting]) -> clap::Error {
    let named = [ContextKind::InvalidArg, ContextKind::PriorArg].map(|kind| error.get(kind).map(ToString::to_string));
    let is_named = |flag: &str| named.iter().flatten().any(|usage| usage.split(' ').next() == Some(flag));
    let renamed = settings.iter().filter(|setting| setting.origin != setting.flag && is_named(&setting.flag));
    let tips = Vec::from_iter(renamed.map(|setting| format!("{} stands for {}", setting.origin, setting.flag).into()));
    if !tips.is_empty() {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips));
    }
    error
}
