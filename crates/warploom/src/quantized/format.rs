//! How a weight is to be quantised, and how one was.

use std::fmt;
use std::str::FromStr;

use warploom_core::quantized::{Offset, Scales, Storage};
use warploom_core::{Code, Sidecar, ensure, error};

use super::ScaleRange;
use crate::tensor::{Layout, MAX_RANK};
use crate::{DType, Error, Result};

/// A format for [`QuantizedWeight::new`](crate::QuantizedWeight::new). It parses from `int4`, `int8`, `mxfp4`, `fp8`,
/// `nvfp4`, or the name of one of GGUF's types, such as `q4_k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Quantization {
    code: Code,
    /// `None` for a whole row.
    pub(super) group: Option<usize>,
    has_zeros: bool,
}

impl Quantization {
    /// 4-bit integers in groups of 128.
    pub const INT4: Self = Self::of(Code::Int4);
    /// 8-bit integers in groups of 128.
    pub const INT8: Self = Self::of(Code::Int8);
    /// 4-bit floats in groups of 32, whose scales are powers of two.
    pub const MXFP4: Self = Self::of(Code::E2M1);
    /// [`DType::E4M3`] in groups of 128.
    pub const FP8: Self = Self::of(Code::E4M3);

    pub(crate) const fn of(code: Code) -> Self {
        let group = match code.record().scales {
            Scales::Chosen => Some(128),
            Scales::PowersOfTwo => Some(32),
            Scales::F16(group) => Some(group as usize),
            Scales::PerRow => None,
        };
        Self { code, group, has_zeros: false }
    }

    /// The name of every format.
    pub fn names() -> impl Iterator<Item = &'static str> {
        Code::ALL.iter().map(|code| code.record().name)
    }

    /// Sets how many consecutive elements of a row share a scale: a multiple of 32. A row's last group may be shorter.
    pub fn group_size(self, size: usize) -> Self {
        Self { group: Some(size), ..self }
    }

    /// Gives each row one scale.
    pub fn whole_rows(self) -> Self {
        Self { group: None, ..self }
    }

    /// Gives each group of integers a zero point, so that its codes need not be centred on zero.
    pub fn zero_points(self, zero_points: bool) -> Self {
        Self { has_zeros: zero_points, ..self }
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Code::ALL.iter().find(|code| code.record().name.eq_ignore_ascii_case(text.trim()));
        found.map(|&code| Self::of(code)).ok_or_else(|| {
            error!(
                Invalid,
                "unknown weight format {text:?}; the formats are {}",
                Vec::from_iter(Self::names()).join(", ")
            )
        })
    }
}

/// The codes' low plane, the [`Sidecar`]s and the activation order, each with its first byte in a weight's data.
type Parts = [Option<(usize, Layout)>; 6];

/// Everything about a quantised weight but its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Encoding {
    pub(crate) code: Code,
    pub(crate) group: usize,
    /// The weight that it stands for, `[.., N, K]`.
    pub(crate) weight: Layout,
    pub(crate) scale_type: DType,
    pub(crate) has_zeros: bool,
    pub(crate) has_order: bool,
    pub(crate) range: ScaleRange,
}

impl Encoding {
    /// Changes with the meaning of a description or with the layout of the data.
    const VERSION: &str = "v1";

    pub(crate) fn new(format: Quantization, dtype: DType, shape: &[usize]) -> Result<Self> {
        let Quantization { code, group, has_zeros } = format;
        let is_float = dtype.is_float() && dtype.bytes() > 1;
        ensure!(is_float, Invalid, "the weight holds {dtype}, but only f16, bf16, f32 and f64 are quantised");
        let (name, plain) = (code.record().name, Self::plain(code, group, dtype, shape)?);
        let may_have_zeros = code.record().offset == Offset::ZeroPoint;
        ensure!(may_have_zeros || !has_zeros, Invalid, "only int4 and int8 have zero points");
        let scale_type = match code.record().scales {
            Scales::Chosen if dtype.bytes() == 2 => dtype,
            Scales::Chosen | Scales::PerRow => DType::F32,
            Scales::PowersOfTwo => DType::BF16,
            Scales::F16(_) => DType::F16,
        };
        let own = Quantization::of(code).group;
        if code.record().scales != Scales::Chosen
            && plain.group != Self::plain(code, own, dtype, shape)?.group
        {
            let groups = own.map_or("one scale for each row".into(), |size| format!("groups of {size}"));
            return Err(error!(Invalid, "{name} always has {groups}"));
        }
        Ok(Self { has_zeros, scale_type, ..plain })
    }

    /// An encoding with scales of the weight's own `dtype`, and neither zero points nor an activation order.
    pub(crate) fn plain(code: Code, group: Option<usize>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let weight = Layout::dense(dtype, shape)?;
        let is_matrix = shape.len() >= 2 && weight.count() > 0;
        ensure!(
            is_matrix,
            Invalid,
            "a quantised weight is [.., N, K] and not empty, but this has shape {shape:?}"
        );
        let (k, run) = (shape[shape.len() - 1], Code::RUN as usize);
        let group = group.filter(|&group| group < k).unwrap_or(k.next_multiple_of(run));
        let fits = group > 0 && group.is_multiple_of(run);
        ensure!(fits, Invalid, "the group size is {group}, but must be a multiple of {run}, or a whole row");
        let largest = Self {
            code,
            group,
            weight,
            scale_type: DType::F32,
            has_zeros: true,
            has_order: true,
            range: ScaleRange::Narrow,
        };
        largest.lay_out().map(|_| Self { scale_type: dtype, has_zeros: false, has_order: false, ..largest })
    }

    /// The batch's sizes, N and K.
    pub(crate) fn sizes(&self) -> (&[usize], usize, usize) {
        let (batch, &[n, k]) = self.weight.shape().split_last_chunk().expect("a weight has two axes");
        (batch, n, k)
    }

    /// How many rows all its matrices have.
    pub(crate) fn rows(&self) -> usize {
        self.weight.count() / self.sizes().2
    }

    /// How many groups a row has.
    #[cfg(feature = "files")]
    pub(crate) fn groups(&self) -> usize {
        self.columns(Sidecar::Scales)
    }

    /// The bytes from one row of the low plane to the next. Long rows start on whole cache lines of a GPU. GGUF's files
    /// have no padding, so the formats that came with them take it only where it adds little.
    fn row_pitch(&self) -> usize {
        let bytes = self.code.row_bytes(self.sizes().2 as u64) as usize;
        let padded = bytes.next_multiple_of(128);
        let is_padded = if self.code.is_rounded() { bytes > 1024 } else { padded - bytes <= bytes / 16 };
        if is_padded { padded } else { bytes }
    }

    /// The elements from one column of a sidecar to the next, which make a multiple of 16 bytes for TMA.
    fn column_pitch(&self) -> usize {
        self.sizes().1.next_multiple_of(if self.code.is_rounded() { 16 } else { 8 })
    }

    /// How many columns `sidecar` has, or would have.
    pub(crate) fn columns(&self, sidecar: Sidecar) -> usize {
        self.sizes().2.div_ceil(self.code.depth(sidecar, self.group as u64) as usize)
    }

    /// Where everything lies in the weight's data.
    pub(crate) fn storage(&self) -> Storage {
        let (([_, sidecars @ .., order], _), (_, n, k)) = (self.parts(), self.sizes());
        Storage {
            code: self.code,
            group: self.group,
            shape: [self.rows() / n, n, k],
            row_pitch: self.row_pitch(),
            sidecars: sidecars.map(|part| part.map(|(start, layout)| (start, layout.dtype))),
            column_pitch: self.column_pitch(),
            order: order.map(|(start, _)| start),
        }
    }

    /// The weight's parts, and the size of the data.
    pub(crate) fn parts(&self) -> (Parts, usize) {
        self.lay_out().expect("the parts fitted when the encoding was made")
    }

    fn lay_out(&self) -> Result<(Parts, usize)> {
        let ((batch, n, k), mut used) = (self.sizes(), 0);
        let mut part = |dtype, batch: &[usize], last: &[usize]| -> Result<_> {
            let (mut shape, rank) = ([0; MAX_RANK], batch.len() + last.len());
            shape.iter_mut().zip(batch.iter().chain(last)).for_each(|(size, given)| *size = *given);
            let (start, layout) = (used, Layout::dense(dtype, &shape[..rank])?);
            let end = start + layout.bytes();
            ensure!(
                end <= isize::MAX as usize,
                OutOfMemory,
                "a weight of shape {:?} is larger than any memory",
                self.weight.shape()
            );
            used = end.next_multiple_of(128);
            Ok(Some((start, layout)))
        };
        let mut parts: Parts = [None; 6];
        parts[0] = part(DType::U8, batch, &[n, self.row_pitch()])?;
        for (place, sidecar) in parts[1..].iter_mut().zip(Sidecar::ALL) {
            if let Some(dtype) = self.code.sidecar_type(sidecar, self.scale_type, self.has_zeros) {
                *place = part(dtype, batch, &[self.columns(sidecar), self.column_pitch()])?;
            }
        }
        if self.has_order {
            parts[5] = part(DType::I32, &[], &[k])?;
        }
        Ok((parts, used))
    }

    fn flags(&self) -> impl Iterator<Item = &'static str> {
        let ranges = ScaleRange::WORDS.map(|(range, word)| (self.range == range, word));
        let flags = [(self.has_zeros, "zeros"), (self.has_order, "order")].into_iter().chain(ranges);
        flags.filter_map(|(is_set, word)| is_set.then_some(word))
    }

    /// Whether `other` differs in no more than the range of its scales.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        Self { range: self.range, ..*other } == *self
    }
}

/// As in `v1 int4 bf16 64x256 group=128 scales=bf16 zeros narrow`.
impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, weight, scale_type, .. } = *self;
        let shape = weight.shape().iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        write!(
            f,
            "{} {} {} {shape} group={group} scales={scale_type}",
            Self::VERSION,
            self.code.record().name,
            weight.dtype
        )?;
        self.flags().try_for_each(|flag| write!(f, " {flag}"))
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words: Vec<_> = text.split_whitespace().collect();
        let read = || {
            let [Self::VERSION, format, dtype, shape, group, scales, ref flags @ ..] = words[..] else {
                return None;
            };
            let shape = shape.split('x').map(str::parse).collect::<Result<Vec<_>, _>>().ok()?;
            let format =
                format.parse::<Quantization>().ok()?.group_size(group.strip_prefix("group=")?.parse().ok()?);
            let mut encoding = Self::plain(format.code, format.group, dtype.parse().ok()?, &shape).ok()?;
            encoding.scale_type = scales.strip_prefix("scales=")?.parse().ok()?;
            encoding.range = ScaleRange::Any;
            for &flag in flags {
                match flag {
                    "zeros" => encoding.has_zeros = true,
                    "order" => encoding.has_order = true,
                    _ => encoding.range = ScaleRange::WORDS.into_iter().find(|&(_, word)| word == flag)?.0,
                }
            }
            // Only what quantising or a checkpoint could have given is accepted.
            let usual =
                Self::new(format.zero_points(encoding.has_zeros), encoding.weight.dtype, &shape).ok()?;
            let is_free = encoding.code.is_rounded() && is_weight_type(encoding.scale_type);
            (is_free || encoding.scale_type == usual.scale_type).then_some(encoding)
        };
        read().ok_or_else(|| {
            error!(
                Invalid,
                "{text:?} describes no quantised weight of this release ({}); quantise it again",
                Self::VERSION
            )
        })
    }
}

/// Whether a scale, or an activation that is multiplied by a quantised weight, may have this `dtype`.
pub(crate) fn is_weight_type(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
}
