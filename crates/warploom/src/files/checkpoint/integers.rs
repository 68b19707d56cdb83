//! GPTQ, AWQ and compressed-tensors, which all pack integers into 32-bit words, each in its own way.

use serde_json::Value;
use warploom_core::DType::{BF16, F16, F32, I32, I64};
use warploom_core::{Code, DType, Result, ensure, error};

use super::layer::{Layer, Part};
use super::{assemble, floats};
use crate::QuantizedWeight;
use crate::quantized::Encoding;

const SCALE_TYPES: &[DType] = &[F16, BF16, F32];

/// Codes run along K within the words of a column, and zero points along N.
pub(super) fn gptq(layer: &Layer, settings: &Value) -> Result<QuantizedWeight> {
    let format = setting(settings, &["checkpoint_format", "format"]).as_str().unwrap_or("gptq");
    let format = if settings["is_marlin_format"] == true { "marlin" } else { format };
    ensure!(
        matches!(format, "gptq" | "gptq_v2"),
        Unsupported,
        "its packing is {format:?}; gptq and gptq_v2 are read"
    );
    let code = code_of(&settings["bits"])?;
    let (codes, fields) = (layer.part(".qweight", &[I32])?, Fields::of(code));
    let [rows, n] = codes.matrix()?;
    let k = rows * fields.count;
    let scales = layer.part(".scales", SCALE_TYPES)?;
    let encoding = Encoding::plain(code, group_size(&settings["group_size"])?, scales.dtype(), &[n, k])?;
    let (scales, pitch) = (scales.shaped(&[encoding.groups(), n])?, n.div_ceil(fields.count));
    let zeros = layer.part(".qzeros", &[I32])?.shaped(&[encoding.groups(), pitch])?;
    // The first version stores one less. gptqmodel subtracts from the whole word, so a zero borrows.
    let (zeros, lacking) = (zeros.words(), if format == "gptq" { fields.ones() } else { 0 });
    let zero = |row: usize, group: usize| {
        fields.get(zeros(group * pitch + row / fields.count).wrapping_add(lacking), row)
    };
    let is_centred =
        || (0..encoding.groups()).all(|group| (0..n).all(|row| zero(row, group) == code.default_zero()));
    let encoding = Encoding { has_zeros: !(settings["sym"] == true && is_centred()), ..encoding };
    let codes = codes.words();
    in_order(
        encoding,
        layer.optional(".g_idx", &[I32, I64])?,
        settings["desc_act"] == true,
        |row, k| fields.get(codes(k / fields.count * n + row), k),
        |row, group| (scales.number(group * n + row) as f32, zero(row, group)),
    )
}

/// Codes and zero points both run along N, with a word's even columns before its odd ones.
pub(super) fn awq(layer: &Layer, settings: &Value) -> Result<QuantizedWeight> {
    let version = setting(settings, &["version", "format"]).as_str().unwrap_or("gemm");
    ensure!(
        version.eq_ignore_ascii_case("gemm"),
        Unsupported,
        "its packing is AWQ's {version:?}; only gemm is read"
    );
    let bits = setting(settings, &["bits", "w_bit"]);
    ensure!(bits == 4, Unsupported, "its config has {bits} for bits, but AWQ is read with 4");
    let codes = layer.part(".qweight", &[I32])?;
    let [k, pitch] = codes.matrix()?;
    let (n, group) = (8 * pitch, group_size(setting(settings, &["group_size", "q_group_size"]))?);
    let scales = layer.part(".scales", SCALE_TYPES)?;
    let encoding =
        Encoding { has_zeros: true, ..Encoding::plain(Code::Int4, group, scales.dtype(), &[n, k])? };
    let scales = scales.shaped(&[encoding.groups(), n])?;
    let zeros = layer.part(".qzeros", &[I32])?.shaped(&[encoding.groups(), pitch])?;
    let [codes, zeros] = [&codes, &zeros].map(Part::words).map(|words| {
        move |row: usize, line: usize| {
            Fields::of(Code::Int4).get(words(line * pitch + row / 8), row % 8 / 2 + row % 2 * 4)
        }
    });
    in_order(encoding, None, false, codes, |row, group| {
        (scales.number(group * n + row) as f32, zeros(row, group))
    })
}

/// Codes run along K within a row, and zero points along N. Both are signed, plus the default zero point.
pub(super) fn compressed_tensors(layer: &Layer, settings: &Value) -> Result<QuantizedWeight> {
    let is_transformed = settings["transform_config"].as_object().is_some_and(|config| !config.is_empty());
    ensure!(
        !is_transformed,
        Unsupported,
        "its transform_config rotates the activations, which a linear layer cannot"
    );
    let codes = layer.part(".weight_packed", &[I32, DType::U8])?;
    let schemes: Vec<_> =
        settings["config_groups"].as_object().into_iter().flat_map(|all| all.values()).collect();
    let format_of =
        |scheme: &Value| scheme["format"].as_str().or(settings["format"].as_str()).map(str::to_owned);
    let wanted = if codes.dtype() == I32 { "pack-quantized" } else { "mxfp4-pack-quantized" };
    let formats: Vec<_> = schemes.iter().filter_map(|scheme| format_of(scheme)).collect();
    let is_known = formats.iter().any(|format| format == wanted);
    ensure!(
        is_known,
        Unsupported,
        "its packings are {formats:?}; pack-quantized and mxfp4-pack-quantized are read"
    );
    if codes.dtype() != I32 {
        let [n, bytes] = codes.matrix()?;
        let scales = layer.part(".weight_scale", &[DType::U8])?.shaped(&[n, bytes.div_ceil(16)])?;
        return floats::microscaled(&[n, 2 * bytes], &codes, &scales);
    }

    let shape = layer.part(".weight_shape", &[I32, I64])?.shaped(&[2])?;
    let (n, k, scales) =
        (shape.number(0) as usize, shape.number(1) as usize, layer.part(".weight_scale", SCALE_TYPES)?);
    // Layers may follow different schemes, and a layer's tensors tell which.
    let follow = |weights: &Value| -> Result<_> {
        let group = if weights["strategy"] == "channel" { None } else { group_size(&weights["group_size"])? };
        let encoding = Encoding::plain(code_of(&weights["num_bits"])?, group, scales.dtype(), &[n, k])?;
        for (part, columns) in
            [(&codes, k.div_ceil(Fields::of(encoding.code).count)), (&scales, encoding.groups())]
        {
            (part.shape() == [n, columns])
                .then_some(())
                .ok_or_else(|| part.misshapen(&format!("{:?}", [n, columns])))?;
        }
        Ok((
            Encoding { has_zeros: weights["symmetric"] == false, ..encoding },
            weights["actorder"] == "group",
        ))
    };
    let (zeros, indices) =
        (layer.optional(".weight_zero_point", &[I32])?, layer.optional(".weight_g_idx", &[I32, I64])?);
    let misfit = |outcome: &Result<(Encoding, bool)>| match outcome {
        Ok((encoding, is_shuffled)) => {
            u8::from(encoding.has_zeros && zeros.is_none() || *is_shuffled && indices.is_none())
        }
        Err(_) => 2,
    };
    let outcomes = schemes.iter().map(|scheme| follow(&scheme["weights"]));
    let (encoding, is_shuffled) = outcomes.min_by_key(misfit).expect("a scheme has this format")?;

    let (fields, groups) = (Fields::of(encoding.code), encoding.groups());
    if encoding.has_zeros && zeros.is_none() {
        return Err(layer.missing(".weight_zero_point"));
    }
    let zeros = zeros.map(|zeros| zeros.shaped(&[n.div_ceil(fields.count), groups])).transpose()?;
    let zeros = zeros.as_ref().map(Part::words);
    let zero = |row: usize, group: usize| Some(fields.get(zeros?(row / fields.count * groups + group), row));
    let (codes, pitch) = (codes.words(), k.div_ceil(fields.count));
    in_order(
        Encoding { has_zeros: zeros.is_some(), ..encoding },
        indices,
        is_shuffled,
        |row, k| fields.get(codes(row * pitch + k / fields.count), k),
        |row, group| (scales.number(row * groups + group) as f32, zero(row, group).unwrap_or_default()),
    )
}

/// Assembles a weight with the members of each group side by side. `indices` names each column's group.
fn in_order(
    encoding: Encoding,
    indices: Option<Part>,
    needs_indices: bool,
    code: impl Fn(usize, usize) -> u8 + Sync,
    groups: impl Fn(usize, usize) -> (f32, u8),
) -> Result<QuantizedWeight> {
    let is_lost = needs_indices && indices.is_none() && encoding.groups() > 1;
    ensure!(!is_lost, Io, "its config says that columns are in activation order, but the layer has no g_idx");
    let k = encoding.sizes().2;
    let mut order: Vec<i32> = (0..).take(k).collect();
    if let Some(indices) = indices.map(|indices| indices.shaped(&[k])).transpose()? {
        let group = |column: i32| indices.number(column as usize) as i64;
        order.sort_by_key(|&column| group(column));
        let is_even =
            order.iter().enumerate().all(|(step, &column)| group(column) == (step / encoding.group) as i64);
        ensure!(
            is_even,
            Io,
            "g_idx does not put {} columns in each of {} groups",
            encoding.group,
            encoding.groups()
        );
    }
    let row = |row, codes: &mut [u8]| {
        codes.iter_mut().zip(&order).for_each(|(target, &column)| *target = code(row, column as usize));
    };
    let mut weight = assemble(Encoding { has_order: !order.is_sorted(), ..encoding }, row, groups)?;
    weight.set_order(&order)?;
    Ok(weight)
}

/// The equal fields of a word, from the lowest bits up.
#[derive(Clone, Copy)]
struct Fields {
    bits: usize,
    count: usize,
}

impl Fields {
    fn of(code: Code) -> Self {
        Self { bits: code.bits() as usize, count: 32 / code.bits() as usize }
    }

    /// The field that `index` comes to, counting on from word to word.
    fn get(self, word: u32, index: usize) -> u8 {
        (word >> (index * self.bits % 32) & ((1 << self.bits) - 1)) as u8
    }

    /// A word with 1 in each field.
    fn ones(self) -> u32 {
        u32::MAX / ((1 << self.bits) - 1)
    }
}

/// A setting that has had several names.
fn setting<'a>(settings: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().map(|name| &settings[name]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

fn code_of(bits: &Value) -> Result<Code> {
    match bits.as_u64() {
        Some(4) => Ok(Code::Int4),
        Some(8) => Ok(Code::Int8),
        _ => Err(error!(Unsupported, "its config has {bits} for bits, but 4 and 8 are read")),
    }
}

/// `None` for a whole row.
fn group_size(size: &Value) -> Result<Option<usize>> {
    let size = size
        .as_i64()
        .ok_or_else(|| error!(Io, "its config has {size} for group_size, which is no integer"))?;
    Ok(size.try_into().ok())
}
