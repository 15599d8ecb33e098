//! Reads a `quantization_config`, and gives each matrix of a model its format.

use serde_json::Value;

use crate::fields::{Fields, Parsed};
use crate::format::{ANY_LINEAR, Format, Formats};
use crate::module_names::{Matching, Module, ModuleMap};
use crate::parameter::Parameter;
use crate::scheme::{self, Scheme};
use crate::spec::ModelSpec;
use crate::{compressed_tensors, modelopt};

const FIELD: &str = "quantization_config";
/// What each method calls its list of the modules that stay floats.
pub const IGNORE_LISTS: [&str; 4] = ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];
const METHODS: &str = "awq, gptq, fp8, fbgemm_fp8, mxfp4, compressed-tensors, modelopt";

/// What a `quantization_config` says beside the formats of the layers, which [`Layers`](crate::spec::Layers) has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quantized {
    pub head: Formats,
    /// Every format that the model's matrices have, once.
    pub formats: Vec<Format>,
}

impl Quantized {
    /// Gives the layers of `spec` their formats. Layers whose formats differ become different kinds.
    pub fn read(file: &Fields, text_model: &Fields, spec: &mut ModelSpec) -> Parsed<Self> {
        let owner = if file.get(FIELD).is_some() { file } else { text_model };
        let Some(fields) = owner.nested(FIELD)? else { return Ok(Self::default()) };
        let rules = Rules::parse(&fields)?;
        let invalid = |problem| owner.invalid(FIELD, problem);

        for stack in 0..spec.stacks.len() {
            let layers = spec.stacks[stack].layers.iter().enumerate().map(|(index, layer)| {
                let prefix = spec.layer_module(stack, index);
                let matrices = layer.parameters().filter(|parameter| !parameter.stays_at_16_bits());
                Ok((layer.clone(), rules.formats(&prefix, matrices, rules.default).map_err(invalid)?))
            });
            spec.stacks[stack].layers = layers.collect::<Parsed<_>>()?;
        }
        // Quantisers skip the head, and their configs often do not say so. So it stays packed only if it is named.
        let head = rules.formats("", spec.lm_head.iter().map(|head| &head.weight), None).map_err(invalid)?;

        let mut formats = Vec::new();
        for (_, format) in
            spec.stacks.iter().flat_map(|stack| &stack.layers.formats).chain([&head]).flat_map(|of| &of.0)
        {
            if !formats.contains(format) {
                formats.push(*format);
            }
        }
        Ok(Self { head, formats })
    }

    /// None unless one scheme describes every quantised matrix.
    pub fn scheme(&self) -> Option<Scheme> {
        if let [format] = self.formats[..] { format.scheme() } else { None }
    }
}

/// Which module has which format.
struct Rules {
    ignored: ModuleMap<()>,
    targets: ModuleMap<Format>,
    /// That of a linear layer that is neither ignored nor among the targets.
    default: Option<Format>,
}

impl Rules {
    fn parse(fields: &Fields) -> Parsed<Self> {
        let everywhere = |scheme| vec![(ANY_LINEAR, Format::Scheme(scheme))];
        let (method, nested) = (fields.text("quant_method")?, fields.nested("quantization")?);
        let is_modelopt = match method {
            Some(method) => method.starts_with("modelopt"),
            None => nested.is_some() || fields.get("quant_algo").is_some(),
        };
        let fields = nested.as_ref().filter(|_| is_modelopt).unwrap_or(fields);
        let targets = match method {
            _ if is_modelopt => modelopt::targets(fields)?,
            Some("awq") => everywhere(scheme::awq(fields)?),
            Some("gptq") => everywhere(scheme::gptq(fields)?),
            Some("fp8") => everywhere(scheme::fp8(fields)?),
            Some("fbgemm_fp8") => everywhere(scheme::fbgemm_fp8()),
            // Transformers packs nothing but the experts, whatever the config leaves out.
            Some("mxfp4") => vec![("experts", Format::Mxfp4)],
            Some("compressed-tensors") => compressed_tensors::targets(fields)?,
            _ => return Err(fields.unsupported("quant_method", METHODS)),
        };
        let matching = if method == Some("compressed-tensors") { Matching::Whole } else { Matching::Part };
        let mut rules = Self { ignored: ModuleMap::new(matching), targets: ModuleMap::new(matching), default: None };
        for (pattern, format) in targets {
            if pattern == ANY_LINEAR {
                rules.default = rules.default.or(Some(format));
            } else {
                let invalid = |cause| fields.invalid(pattern, format!("is an invalid regular expression: {cause}"));
                rules.targets.insert(pattern, format).map_err(invalid)?;
            }
        }
        for list in IGNORE_LISTS {
            for pattern in fields.list(list, "names", Value::as_str)?.unwrap_or_default() {
                let invalid = |cause| fields.invalid(list, format!("has an invalid regular expression: {cause}"));
                rules.ignored.insert(pattern, ()).map_err(invalid)?;
            }
        }
        for pattern in if method == Some("gptq") { scheme::left_out_by_gptq(fields)? } else { Vec::new() } {
            let invalid = |cause| fields.invalid("dynamic", format!("has an invalid regular expression: {cause}"));
            rules.ignored.insert(&format!("re:{pattern}"), ()).map_err(invalid)?;
        }
        Ok(rules)
    }

    /// `prefix` starts the names of the tensors.
    fn formats<'a>(
        &self,
        prefix: &str,
        parameters: impl Iterator<Item = &'a Parameter>,
        default: Option<Format>,
    ) -> Result<Formats, String> {
        let mut formats = Formats::default();
        for parameter in parameters {
            let modules =
                Vec::from_iter(parameter.0.iter().map(|tensor| Module::of(&format!("{prefix}{}", tensor.name))));
            let format = self.format(&modules[0], default)?;
            for other in &modules[1..] {
                if self.format(other, default)? != format {
                    let (first, second) = (modules[0].name(), other.name());
                    return Err(format!("gives {first} and {second} different formats, but they are one product"));
                }
            }
            formats.0.extend(format.map(|format| (parameter.name(), format)));
        }
        Ok(formats)
    }

    fn format(&self, module: &Module, default: Option<Format>) -> Result<Option<Format>, String> {
        let failed = |cause| format!("has a regular expression that fails on {}: {cause}", module.name());
        match self.ignored.get(module).map_err(failed)? {
            Some(()) => Ok(None),
            None => Ok(self.targets.get(module).map_err(failed)?.or(default)),
        }
    }
}
