//! A checkpoint's settings, gathered from all the files that hold them.
//!
//! Each format lists the keys that it knows in a [`Vocabulary`]. Any other key that is set is refused by name, since it
//! might change a layer's values.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use warploom_core::{Result, ensure, error};

use crate::files::{json, prefix_file_name};

/// Each file that may hold settings, where in it they are, and the method that the file's name implies.
const FILES: [(&str, &[&str], Option<&str>); 5] = [
    (
        "config.json",
        &["/quantization_config", "/text_config/quantization_config", "/compression_config"],
        None,
    ),
    ("quantize_config.json", &[""], Some("gptq")),
    ("quant_config.json", &[""], Some("awq")),
    ("quantization_config.json", &[""], None),
    ("hf_quant_config.json", &["/quantization"], Some("modelopt")),
];

pub(super) fn file_names() -> impl Iterator<Item = &'static str> {
    FILES.iter().map(|&(file, ..)| file)
}

/// The names of the setting that gives the method. Every vocabulary knows them.
const METHOD: &[&str] = &["quant_method", "method"];

/// One JSON object of settings.
pub(super) struct Source {
    /// How a message names this object, such as `config.json's text_config`.
    pub(super) place: String,
    pub(super) values: Value,
    implied_method: Option<&'static str>,
}

impl Source {
    /// The files of settings that `folder` has.
    pub(super) fn files(folder: &Path) -> Vec<PathBuf> {
        file_names().map(|file| folder.join(file)).filter(|path| path.exists()).collect()
    }

    /// Reads the objects of settings in `files`.
    pub(super) fn read(files: &[PathBuf]) -> Result<Vec<Self>> {
        let mut sources = Vec::new();
        for (file, pointers, implied_method) in FILES {
            let Some(path) = files.iter().find(|path| path.ends_with(file)) else { continue };
            let mut config = json::config(path).map_err(|error| prefix_file_name(path, &error))?;
            for pointer in pointers {
                let values = config.pointer_mut(pointer).map(Value::take).unwrap_or_default();
                let place =
                    if pointer.starts_with("/text") { format!("{file}'s text_config") } else { file.into() };
                if is_set(&values) {
                    sources.push(Self { place, values, implied_method });
                }
            }
        }
        Ok(sources)
    }

    /// The object `values`, which this one holds under `key`.
    pub(super) fn nested(&self, key: &str, values: &Value) -> Self {
        Self { place: format!("{}'s {key:.200}", self.place), values: values.clone(), implied_method: None }
    }

    /// Each member of the object under `key`, with its name.
    pub(super) fn members(&self, key: &str) -> Result<Vec<(&str, Self)>> {
        let all = self.nested(key, &self.values[key]);
        ensure!(all.values.is_object() || !is_set(&all.values), Io, "{} is not a JSON object", all.place);
        let members = self.values[key].as_object().into_iter().flatten();
        Ok(members
            .map(|(name, values)| (&**name, self.nested(&format!("{key}[{name:?}]"), values)))
            .collect())
    }
}

/// The method that `sources` state, or else the one that their files' names imply.
pub(super) fn method(sources: &[Source]) -> Result<Option<String>> {
    let mut stated = Settings::default();
    for source in sources {
        METHOD.iter().try_for_each(|key| stated.add(METHOD[0], Setting::of(source, key)))?;
    }
    let implied = sources.iter().find_map(|source| source.implied_method);
    let method = stated.get(METHOD[0]);
    ensure!(method.is_string() || method.is_null(), Io, "{}, which is no name", stated.cite(METHOD[0]));
    Ok(method.as_str().or(implied).map(str::to_ascii_lowercase))
}

/// The keys that a format knows.
pub(super) struct Vocabulary {
    /// The settings that its importer reads. Each goes by the first of its names.
    pub(super) read: &'static [&'static [&'static str]],
    /// The value that a source implies by leaving a setting out, where that must agree with the other sources.
    pub(super) implied: &'static [(&'static str, &'static str)],
    /// Lists of keys, with spaces between them, that have no bearing on a stored layer's values or that are read
    /// straight from a [`Source`].
    pub(super) ignored: &'static [&'static str],
}

#[derive(Clone)]
struct Setting {
    value: Value,
    /// Where and how it was given, as a clause of a message.
    citation: String,
}

impl Setting {
    fn of(source: &Source, key: &str) -> Option<Self> {
        let value = Some(&source.values[key]).filter(|value| is_set(value))?;
        let citation = format!("{} has {:.200} for {key:.200}", source.place, value.to_string());
        let value = match (value.as_str(), value.as_f64()) {
            (Some(text), _) => text.to_ascii_lowercase().into(),
            (_, Some(number)) if number.fract() == 0.0 => (number as i64).into(),
            _ => value.clone(),
        };
        Some(Self { value, citation })
    }
}

/// The settings under which a layer is read. Text is in lower case, and 4.0 is 4.
#[derive(Clone, Default)]
pub(super) struct Settings(BTreeMap<&'static str, Setting>);

impl Settings {
    /// Joins `sources`, which must agree with each other and set only what `vocabulary` knows.
    pub(super) fn new<'s>(
        sources: impl IntoIterator<Item = &'s Source>,
        vocabulary: &Vocabulary,
    ) -> Result<Self> {
        let mut settings = Self::default();
        for source in sources {
            let refusal = || error!(Unsupported, "{} is not a JSON object of settings", source.place);
            for key in source.values.as_object().ok_or_else(refusal)?.keys() {
                let ignored = vocabulary.ignored.iter().flat_map(|keys| keys.split_whitespace());
                if ignored.chain(METHOD.iter().copied()).any(|known| known == key) {
                    continue;
                }
                let Some(setting) = Setting::of(source, key) else { continue };
                let names = vocabulary.read.iter().find(|names| names.contains(&key.as_str()));
                let refusal = || {
                    error!(Unsupported, "{}, which is not read and may change the values", setting.citation)
                };
                settings.add(names.ok_or_else(refusal)?[0], Some(setting))?;
            }
            for &(name, value) in vocabulary.implied {
                let mut spellings =
                    vocabulary.read.iter().filter(|names| names[0] == name).copied().flatten();
                let citation = format!("{} has no {name}, which means {value:?}", source.place);
                let is_absent = spellings.all(|key| !is_set(&source.values[key]));
                settings.add(name, is_absent.then(|| Setting { value: value.into(), citation }))?;
            }
        }
        Ok(settings)
    }

    fn add(&mut self, name: &'static str, setting: Option<Setting>) -> Result<()> {
        let Some(setting) = setting else { return Ok(()) };
        let earlier = self.0.entry(name).or_insert_with(|| setting.clone());
        ensure!(
            earlier.value == setting.value,
            Io,
            "{}, but {}; correct the wrong one",
            earlier.citation,
            setting.citation
        );
        Ok(())
    }

    /// These settings, with those of `overrides` in place of their own.
    pub(super) fn with(&self, overrides: Self) -> Self {
        Self(self.0.clone().into_iter().chain(overrides.0).collect())
    }

    /// Adds a fact that no single key states.
    pub(super) fn set(&mut self, name: &'static str) {
        self.0.insert(name, Setting { value: true.into(), citation: String::new() });
    }

    /// Whether `other` holds the same values, wherever those came from.
    pub(super) fn has_same_values(&self, other: &Self) -> bool {
        self.0.len() == other.0.len()
            && self.0.iter().all(|(name, setting)| setting.value == *other.get(name))
    }

    /// The value of the setting `name`, which is null if it is not set.
    pub(super) fn get(&self, name: &str) -> &Value {
        self.0.get(name).map_or(&Value::Null, |setting| &setting.value)
    }

    /// Where and how the setting `name` was given, as a clause such as `config.json has 3 for bits`.
    pub(super) fn cite(&self, name: &str) -> String {
        self.0
            .get(name)
            .map_or_else(|| format!("its config has no {name}"), |setting| setting.citation.clone())
    }

    /// The setting as one of `known`, which spells numbers and booleans as JSON does. `None` if it is not set.
    pub(super) fn one_of(&self, name: &str, known: &[&'static str]) -> Result<Option<&'static str>> {
        let value = self.get(name);
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let found = known.iter().copied().find(|&known| known == text);
        let list = known.join(", ");
        ensure!(
            found.is_some() || value.is_null(),
            Unsupported,
            "{}, but what is read is {list}",
            self.cite(name)
        );
        Ok(found)
    }

    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>> {
        Ok(self.one_of(name, &["true", "false"])?.map(|flag| flag == "true"))
    }

    /// The setting `group_size`, or `None` for the -1 that stands for a whole row.
    pub(super) fn group_size(&self) -> Result<Option<usize>> {
        match self.get("group_size").as_i64() {
            Some(-1) => Ok(None),
            Some(size @ 1..) => Ok(Some(size as usize)),
            _ => Err(error!(Io, "{}; it needs an integer above 0, or -1", self.cite("group_size"))),
        }
    }
}

/// Packages write null, or an empty list or object, for a feature that is off.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
        _ => true,
    }
}
