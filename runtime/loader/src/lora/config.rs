//! `adapter_config.json`: which modules an adapter changes, their ranks and scalings, and what it must not ask for.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::patterns::{Pattern, PatternMap};

/// PEFT's default for both `r` and `lora_alpha`.
const DEFAULT: u32 = 8;

/// Options that are read here, or that matter only in training. Any other must be unset.
const KNOWN: &str = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern target_modules target_parameters \
    exclude_modules layers_to_transform layers_pattern bias init_lora_weights base_model_name_or_path task_type \
    auto_mapping peft_version revision inference_mode lora_dropout fan_in_fan_out megatron_config megatron_core \
    loftq_config eva_config corda_config astra_config lora_ga_config velora_config qalora_group_size runtime_config \
    ensure_weight_tying";

/// What the better known of the other options ask for.
const FEATURES: [(&str, &str); 7] = [
    ("use_dora", "DoRA"),
    ("modules_to_save", "whole modules in place of the base's"),
    ("lora_bias", "a bias in B"),
    ("trainable_token_indices", "trained embeddings"),
    ("layer_replication", "repeated layers"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("use_qalora", "QA-LoRA"),
];

/// These leave the base's weights alone. With the others, such as PiSSA, an adapter is for a base that has changed.
const PLAIN_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub struct PeftConfig {
    /// `base_model_name_or_path`.
    pub(super) base: Option<String>,
    rank: u32,
    alpha: f64,
    is_rank_stabilized: bool,
    ranks: PatternMap<u32>,
    alphas: PatternMap<f64>,
    /// None if it does not say, so that every module of the file counts.
    targets: Option<Vec<Pattern>>,
    excluded: Vec<Pattern>,
    /// Empty for all.
    layers: Vec<u64>,
}

impl PeftConfig {
    pub(super) fn parse(json: &str) -> Result<Self> {
        let config: Map<String, Value> = serde_json::from_str(json).context("it is not a JSON object")?;
        refuse_missing_features(&config)?;
        let get = |name: &str| config.get(name).filter(|value| is_set(value));
        let given = |name: &str| config.get(name).filter(|value| !value.is_null());
        let field = |name: &'static str| move || format!("`{name}`");
        // A router is a parameter in transformers 5, and a module here.
        let parameters = names(get("target_parameters"), ".weight").with_context(field("target_parameters"))?;
        let modules = get("target_modules").filter(|value| *value != "all-linear");
        let layers = given("layers_to_transform").map_or(&[][..], |layers| match layers {
            Value::Array(all) => all,
            one => std::slice::from_ref(one),
        });
        Ok(Self {
            base: get("base_model_name_or_path").and_then(Value::as_str).map(str::to_owned),
            rank: given("r").map_or(Ok(DEFAULT), rank).with_context(field("r"))?,
            alpha: given("lora_alpha").map_or(Ok(DEFAULT.into()), alpha).with_context(field("lora_alpha"))?,
            is_rank_stabilized: given("use_rslora")
                .map_or(Some(false), Value::as_bool)
                .context("`use_rslora` must be true or false")?,
            ranks: pattern_map(get("rank_pattern"), rank).with_context(field("rank_pattern"))?,
            alphas: pattern_map(get("alpha_pattern"), alpha).with_context(field("alpha_pattern"))?,
            targets: match modules {
                Some(_) => Some(
                    names(modules, "").with_context(field("target_modules"))?.into_iter().chain(parameters).collect(),
                ),
                None => None,
            },
            excluded: names(get("exclude_modules"), "").with_context(field("exclude_modules"))?,
            layers: layers
                .iter()
                .map(Value::as_u64)
                .collect::<Option<_>>()
                .context("`layers_to_transform` must be numbers")?,
        })
    }

    /// The highest that any module may have.
    pub fn max_rank(&self) -> u32 {
        self.ranks.values().fold(self.rank, u32::max)
    }

    /// `module` is named as the adapter names it, here and below.
    pub(super) fn rank_and_scaling(&self, module: &str) -> Result<(u32, f32)> {
        let (rank, alpha) =
            (self.ranks.get(module)?.unwrap_or(self.rank), self.alphas.get(module)?.unwrap_or(self.alpha));
        let divisor = if self.is_rank_stabilized { f64::from(rank).sqrt() } else { rank.into() };
        Ok((rank, (alpha / divisor) as f32))
    }

    /// PEFT ignores the weights of any other module.
    pub(super) fn targets(&self, module: &str) -> Result<bool> {
        let any =
            |all: &[Pattern]| all.iter().try_fold(false, |found, each| anyhow::Ok(found || each.matches(module)?));
        let is_named_whole =
            self.targets.iter().flatten().any(|each| matches!(each, Pattern::Suffix(name) if name == module));
        let layer = module.split('.').find_map(|word| word.parse().ok());
        let is_in_layers =
            self.layers.is_empty() || is_named_whole || layer.is_some_and(|own| self.layers.contains(&own));
        Ok(is_in_layers && !any(&self.excluded)? && self.targets.as_deref().map_or(Ok(true), any)?)
    }
}

fn refuse_missing_features(config: &Map<String, Value>) -> Result<()> {
    let kind = config.get("peft_type").context("it has no `peft_type`, so PEFT did not write it")?;
    ensure!(kind == "LORA", "its `peft_type` is {kind}, and only LORA is supported");
    if let Some(bias) = config.get("bias").filter(|bias| is_set(bias) && *bias != "none") {
        bail!("its `bias` is {bias}, and trained biases are not supported");
    }
    if let Some(method) = config.get("init_lora_weights").and_then(Value::as_str) {
        ensure!(
            PLAIN_INITIALISATIONS.contains(&&*method.to_lowercase()),
            "its `init_lora_weights` is {method:?}, which changes the base's weights; have PEFT save it as a plain \
             LoRA, with `path_initial_model_for_weight_conversion`"
        );
    }
    let is_known = |name: &str| KNOWN.split(' ').any(|known| known == name);
    let Some((name, _)) = config.iter().find(|(name, value)| is_set(value) && !is_known(name)) else { return Ok(()) };
    Err(match FEATURES.iter().find(|(option, _)| option == name) {
        Some((_, feature)) => {
            anyhow!("it sets `{name}`, for {feature}, which is not supported; merge it into its base")
        }
        None => anyhow!("it sets `{name}`, which is not supported, and may change the result"),
    })
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

fn rank(value: &Value) -> Result<u32> {
    value
        .as_u64()
        .and_then(|rank| u32::try_from(rank).ok())
        .filter(|rank| *rank > 0)
        .context("a rank must be a whole number above 0")
}

fn alpha(value: &Value) -> Result<f64> {
    value.as_f64().filter(|alpha| (*alpha as f32).is_finite()).context("an alpha must be a finite number")
}

fn pattern_map<T: Copy>(value: Option<&Value>, read: fn(&Value) -> Result<T>) -> Result<PatternMap<T>> {
    let entries = value.map(|value| value.as_object().context("it must be an object")).transpose()?;
    PatternMap::new(entries.into_iter().flatten().map(|(key, value)| Ok((&**key, read(value)?))))
}

/// A regular expression, or a list of the ends of names, each of which loses `suffix`.
fn names(value: Option<&Value>, suffix: &str) -> Result<Vec<Pattern>> {
    let end = |name: &Value| name.as_str().map(|name| Pattern::Suffix(name.trim_end_matches(suffix).to_owned()));
    match value {
        None => Ok(Vec::new()),
        Some(Value::String(regex)) => Ok(vec![Pattern::whole(regex)?]),
        Some(list) => {
            list.as_array().and_then(|all| all.iter().map(end).collect()).context("it must be a list of names")
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use serde_json::json;

    use super::*;

    fn parse(mut fields: Value) -> Result<PeftConfig> {
        fields.as_object_mut().unwrap().entry("peft_type").or_insert("LORA".into());
        PeftConfig::parse(&fields.to_string())
    }

    #[test]
    fn the_first_pattern_that_ends_a_name_gives_its_rank_and_alpha() {
        let ranks = json!({"^model.layers.0.mlp.up_proj": 2, "up_proj": 4, r"layers\.1\..*_proj": 25});
        let fields = json!({"r": 16, "lora_alpha": 10, "rank_pattern": ranks, "alpha_pattern": {"1.mlp.up_proj": 1.5}});
        let config = parse(fields.clone()).unwrap();
        let of = |module: &str| config.rank_and_scaling(&format!("model.layers.{module}")).unwrap();
        let modules = ["0.mlp.up_proj", "1.mlp.up_proj", "11.mlp.up_proj", "1.mlp.gate_up_proj", "2.mlp.gate_up_proj"];
        assert_eq!(modules.map(of), [(2, 5.0), (4, 0.375), (4, 2.5), (25, 0.4), (16, 0.625)]);
        assert_eq!(config.max_rank(), 25);
        let stabilized = parse(json!({"r": 16, "lora_alpha": 10, "use_rslora": true})).unwrap();
        assert_eq!(stabilized.rank_and_scaling("lm_head").unwrap(), (16, 2.5));
    }

    #[test]
    fn a_module_counts_only_if_the_config_targets_it() {
        let modules = ["model.layers.0.q_proj", "model.layers.1.q_proj", "model.layers.1.mlp.gate", "lm_head"];
        for (fields, expected) in [
            (json!({"target_modules": "all-linear"}), [true; 4]),
            (json!({"target_modules": ["q_proj", "head"]}), [true, true, false, false]),
            (json!({"target_modules": ["q_proj", "lm_head"], "layers_to_transform": 0}), [true, false, false, true]),
            (json!({"target_modules": r".*\.1\..*", "exclude_modules": ["gate"]}), [false, true, false, false]),
            (json!({"target_modules": ["lm_head"], "target_parameters": ["gate.weight"]}), [false, false, true, true]),
        ] {
            let config = parse(fields.clone()).unwrap();
            assert_eq!(modules.map(|module| config.targets(module).unwrap()), expected, "{fields}");
        }
    }

    #[test]
    fn what_would_change_the_result_is_refused_by_name_and_is_harmless_when_unset() {
        for (name, value) in [
            ("peft_type", json!("IA3")),
            ("use_dora", json!(true)),
            ("modules_to_save", json!(["lm_head"])),
            ("bias", json!("lora_only")),
            ("init_lora_weights", json!("pissa_niter_4")),
            ("an_option_of_next_year", json!(0.5)),
            ("r", json!(0)),
            ("lora_alpha", json!(1e300)),
            ("rank_pattern", json!({"(": 4})),
            ("target_modules", json!([1])),
            ("target_modules", json!(r"\w\w\b".repeat(1000))),
            (
                "alpha_pattern",
                Value::Object((0..9).map(|key| (format!("{key}{}", "a*".repeat(250)), json!(1))).collect()),
            ),
        ] {
            let error = format!("{:#}", parse(json!({name: value})).err().unwrap());
            assert!(error.contains(&format!("`{name}`")), "{error}");
        }
        parse(json!({"use_dora": false, "modules_to_save": [], "bias": "none", "an_option_of_next_year": null}))
            .unwrap();
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn any_values_give_an_error_or_a_finite_scaling(
            fields in prop::collection::vec((select(Vec::from_iter(KNOWN.split(' ').take(13))), 0..6usize, "[a.*(|)\\\\]{0,5}", any::<i32>()), 0..4),
        ) {
            let field = |(name, kind, text, number): (&str, usize, String, i32)| {
                let values = [json!(text), json!(number), json!([text]), json!([number]), json!({&text: number}), json!(true)];
                (name.to_owned(), values[kind].clone())
            };
            if let Ok(config) = parse(Value::Object(fields.into_iter().map(field).collect())) {
                let (rank, scaling) = config.rank_and_scaling("a.0.a").unwrap();
                prop_assert!((1..=config.max_rank()).contains(&rank) && scaling.is_finite() && config.targets("a.0.a").is_ok());
            }
        }
    }
}
