//! GPTQ and AWQ, whose layers have tensors of the same names and whose configs share their keys.

use serde_json::Value;
use warploom_core::DType::{I32, I64};
use warploom_core::{Code, Result, ensure};

use super::encoding;
use super::layer::{Layer, Part, SCALE_TYPES};
use super::settings::{Settings, Source, Vocabulary};
use super::words::{Fields, code_of, in_order};
use crate::QuantizedWeight;
use crate::quantized::Encoding;

/// How the codes were chosen, by auto-gptq, optimum, gptqmodel and auto-round.
pub(super) const CALIBRATION: &str = "damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse \
    dataset tokenizer model_seqlen batch_size pad_token_id cache_block_outputs meta provider autoround_version \
    iters lr minmax_lr nsamples seqlen amp gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning \
    enable_norm_bias_tuning enable_quanted_input train_bs scale_dtype";
/// Which layers are quantised, which their tensors tell as well, and what files are called.
pub(super) const SELECTION: &str = "lm_head modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize \
    module_name_preceding_first_block to_quant_block_names quant_block_list model_name_or_path model_file_base_name";
/// Which of another library's kernels run.
const KERNELS: &str = "use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse \
    fuse_max_seq_len modules_to_fuse";
/// How auto-round would round the activations.
const ACTIVATIONS: &str = "act_bits act_data_type act_dynamic act_group_size act_sym";
/// Settings for particular layers, from gptqmodel and from auto-round.
const OVERRIDES: &str = "dynamic extra_config";

const BITS: &[&str] = &["bits", "w_bit", "wbits"];
const GROUP_SIZE: &[&str] = &["group_size", "q_group_size"];
const FORMAT: &[&str] = &["checkpoint_format", "format", "version"];

const GPTQ: Vocabulary = Vocabulary {
    read: &[
        BITS,
        GROUP_SIZE,
        FORMAT,
        &["sym"],
        &["desc_act"],
        &["data_type"],
        &["pack_dtype"],
        &["is_marlin_format"],
    ],
    implied: &[("checkpoint_format", "gptq")],
    ignored: &[CALIBRATION, SELECTION, KERNELS, ACTIVATIONS, OVERRIDES, "backend"],
};

/// transformers writes its GPTQ default for `sym` here too. `zero_point` is what counts.
const AWQ: Vocabulary = Vocabulary {
    read: &[
        BITS,
        GROUP_SIZE,
        FORMAT,
        &["zero_point"],
        &["desc_act"],
        &["data_type"],
        &["pack_dtype"],
        &["backend"],
    ],
    implied: &[],
    ignored: &[CALIBRATION, SELECTION, KERNELS, ACTIVATIONS, OVERRIDES, "sym"],
};

/// What particular layers may set: only what their tensors can confirm.
const OVERRIDE: Vocabulary = Vocabulary {
    read: &[BITS, GROUP_SIZE, &["sym"], &["desc_act"], &["data_type"]],
    implied: &[],
    ignored: &[CALIBRATION, ACTIVATIONS],
};

/// Set among the settings when gptqmodel says that it wrote the checkpoint.
const BY_GPTQMODEL: &str = "by gptqmodel";

pub(super) fn schemes(sources: &[Source]) -> Result<Vec<Settings>> {
    let mut settings = Settings::new(sources, &GPTQ)?;
    settings.one_of("checkpoint_format", &["gptq", "gptq_v2"])?;
    settings.one_of("is_marlin_format", &["false"])?;
    // Before 0.9 it packed as auto-gptq does.
    let is_gptqmodel = |name: &Value| {
        let version = name.as_str().and_then(|name| name.strip_prefix("gptqmodel:"));
        version.is_some_and(|version| !version.starts_with("0.") || version.starts_with("0.9"))
    };
    let quantizers = sources.iter().map(|source| &source.values["meta"]["quantizer"]);
    if quantizers
        .flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice))
        .any(is_gptqmodel)
    {
        settings.set(BY_GPTQMODEL);
    }
    with_overrides(settings, sources)
}

pub(super) fn awq_schemes(sources: &[Source]) -> Result<Vec<Settings>> {
    let settings = Settings::new(sources, &AWQ)?;
    settings.one_of("checkpoint_format", &["gemm"])?;
    // Every other value names a kernel for the same packing.
    ensure!(
        settings.get("backend") != "llm-awq",
        Unsupported,
        "{}, whose packing is not read",
        settings.cite("backend")
    );
    with_overrides(settings, sources)
}

fn with_overrides(settings: Settings, sources: &[Source]) -> Result<Vec<Settings>> {
    settings.one_of("pack_dtype", &["int32", "torch.int32"])?;
    let mut schemes = vec![settings];
    for (source, key) in sources.iter().flat_map(|source| OVERRIDES.split(' ').map(move |key| (source, key)))
    {
        // A pattern that starts with a minus leaves its layers plain.
        for (_, overrides) in source.members(key)?.iter().filter(|(pattern, _)| !pattern.starts_with("-:")) {
            schemes.push(schemes[0].with(Settings::new([overrides], &OVERRIDE)?));
        }
    }
    Ok(schemes)
}

/// The scales and the words of zero points of a weight of this `shape`, both with a row for each group.
fn groups(
    layer: &Layer,
    settings: &Settings,
    code: Code,
    shape: [usize; 2],
) -> Result<(Encoding, Part, Part)> {
    settings.one_of("data_type", &["int", "int_sym", "int_asym"])?;
    let (scales, n) = (layer.part(".scales", SCALE_TYPES)?, shape[0]);
    let encoding = encoding(code, settings.group_size()?, scales.dtype(), &shape)?;
    let scales = scales.shaped(&[encoding.groups(), n])?;
    let zeros =
        layer.part(".qzeros", &[I32])?.shaped(&[encoding.groups(), n.div_ceil(Fields::of(code).count)])?;
    Ok((encoding, scales, zeros))
}

/// A zero point that is not the middle code, if there is one.
fn off_centre(encoding: &Encoding, zero: impl Fn(usize, usize) -> u8) -> Option<u8> {
    let places = (0..encoding.groups()).flat_map(|group| (0..encoding.rows()).map(move |row| (row, group)));
    places.map(|(row, group)| zero(row, group)).find(|&zero| zero != encoding.code.default_zero())
}

/// Codes run along K within the words of a column, and zero points along N.
pub(super) fn import(layer: &Layer, settings: &Settings) -> Result<QuantizedWeight> {
    layer.expect_only(&[".qweight", ".qzeros", ".scales", ".g_idx"])?;
    let code = code_of(settings, "bits")?;
    let (codes, fields) = (layer.part(".qweight", &[I32])?, Fields::of(code));
    let [rows, n] = codes.matrix()?;
    let (encoding, scales, zeros) = groups(layer, settings, code, [n, rows * fields.count])?;
    let (words, pitch) = (zeros.words(), zeros.shape()[1]);

    // The first version stores one less. gptqmodel subtracts from the whole word, so a zero point of 0 borrows.
    let is_first_version = settings.get("checkpoint_format") == "gptq";
    let lacking = if is_first_version { fields.ones() } else { 0 };
    let zero = |row: usize, group: usize| {
        fields.get(words(group * pitch + row / fields.count).wrapping_add(lacking), row)
    };
    let is_symmetric = settings.flag("sym")? == Some(true);
    if let Some(found) = is_symmetric.then(|| off_centre(&encoding, zero)).flatten() {
        let (sym, version, centre) =
            (settings.cite("sym"), settings.cite("checkpoint_format"), code.default_zero());
        return Err(zeros.contradiction(format_args!(
            "holds a zero point of {found}, not {centre}, though {sym}; {version}, and one of the two is wrong"
        )));
    }
    if is_first_version && settings.get(BY_GPTQMODEL).is_null() {
        let is_lost = (0..encoding.groups() * pitch).any(|index| may_have_lost_zeros(fields, words(index)));
        ensure!(
            !is_lost,
            Unsupported,
            "\"{}.qzeros\" holds a zero point of 0 as auto-gptq stores it, over the zero points that follow; quantise \
             the model again, with gptqmodel or with sym",
            layer.stem
        );
    }

    let codes = codes.words();
    in_order(
        Encoding { has_zeros: !is_symmetric, ..encoding },
        layer.optional(".g_idx", &[I32, I64])?,
        settings.flag("desc_act")? == Some(true),
        |row, k| fields.get(codes(k / fields.count * n + row), k),
        |row, group| (scales.number(group * n + row) as f32, zero(row, group)),
    )
}

/// Whether auto-gptq may have overwritten zero points in `word`. It stores a 0 as -1, whose sign fills every higher
/// field with ones. Only a 0 in the last field harms none, and a field of ones below a lesser one is not its work.
fn may_have_lost_zeros(fields: Fields, word: u32) -> bool {
    let is_full = |index: &usize| fields.get(word, *index) == fields.get(u32::MAX, 0);
    (0..fields.count - 1)
        .find(is_full)
        .is_some_and(|first| (first..fields.count).all(|index| is_full(&index)))
}

/// Codes and zero points both run along N, with a word's even columns before its odd ones.
pub(super) fn import_awq(layer: &Layer, settings: &Settings) -> Result<QuantizedWeight> {
    layer.expect_only(&[".qweight", ".qzeros", ".scales"])?;
    settings.one_of("bits", &["4"])?;
    settings.one_of("desc_act", &["false"])?;
    let (code, codes) = (code_of(settings, "bits")?, layer.part(".qweight", &[I32])?);
    let [k, pitch] = codes.matrix()?;
    let n = 8 * pitch;
    let (encoding, scales, zeros) = groups(layer, settings, code, [n, k])?;
    let [codes, zero] = [&codes, &zeros].map(Part::words).map(|words| {
        move |row: usize, step: usize| {
            Fields::of(code).get(words(step * pitch + row / 8), row % 8 / 2 + row % 2 * 4)
        }
    });
    if let (Some(false), Some(found)) = (settings.flag("zero_point")?, off_centre(&encoding, zero)) {
        return Err(zeros.contradiction(format_args!(
            "holds a zero point of {found}, but {}",
            settings.cite("zero_point")
        )));
    }
    in_order(Encoding { has_zeros: true, ..encoding }, None, false, codes, |row, group| {
        (scales.number(group * n + row) as f32, zero(row, group))
    })
}
