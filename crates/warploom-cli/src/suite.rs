//! Lists of problems, read from CSV or drawn at random.

use std::fmt;
use std::path::Path;

use warploom::{Activation, DType, Matmul, Plan, Quantization, QuantizedView, TensorView};
use warploom_core::ensure;
use warploom_core::random::Random;

use crate::failure::{Failure, Outcome};

const COLUMNS: [&str; 9] = ["group", "batch", "m", "n", "k", "dtype", "layout", "epilogue", "plan"];

/// The most elements that an operand may have, which no device's memory holds.
const MOST_ELEMENTS: u128 = 1 << 40;

/// The rows, columns and steps of K in a block that shares a scale.
pub(crate) const BLOCK: usize = 128;

/// What a row stands for, which the name of its group says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    /// B is a weight in 4 bits, with a scale for each 128 steps of K.
    Int4,
    /// A has a scale for each row and block of K, and B for each block.
    Scaled,
    /// The batch counts the experts, among which the M rows are dealt out.
    Grouped,
}

/// What a group's name is, or starts with before a hyphen.
const KINDS: [(&str, Kind); 3] = [("int4", Kind::Int4), ("fp8", Kind::Scaled), ("grouped", Kind::Grouped)];

/// What such a product takes beside the plain one's operands.
pub(crate) enum Aid<'a> {
    None,
    Weight(QuantizedView<'a>),
    Scales([TensorView<'a>; 2]),
    Ends(TensorView<'a>),
}

/// One line of a suite.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Row {
    pub group: String,
    pub problem: Problem,
    /// The choices that it fixes, if any.
    pub plan: Plan,
}

/// A product of contiguous operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Problem {
    pub kind: Kind,
    pub batch: usize,
    pub m: usize,
    /// The columns of B. A gated activation leaves half as many.
    pub n: usize,
    pub k: usize,
    pub dtype: DType,
    /// Whether A and B are stored transposed.
    pub transposed: [bool; 2],
    pub bias: bool,
    pub add: bool,
    pub activation: Option<Activation>,
    pub gated: bool,
}

impl Problem {
    /// The type in which the operands, the bias and the addend are stored.
    pub(crate) fn stored_type(&self) -> DType {
        if self.dtype == DType::TF32 { DType::F32 } else { self.dtype }
    }

    /// The columns of the output.
    pub(crate) fn columns(&self) -> usize {
        if self.gated { self.n / 2 } else { self.n }
    }

    /// The same with a plain weight in place of a packed one.
    pub(crate) fn dequantized(&self) -> Self {
        Self { kind: if self.kind == Kind::Int4 { Kind::Plain } else { self.kind }, ..*self }
    }

    /// The matrices of A and of the output.
    fn matrices(&self) -> usize {
        if self.kind == Kind::Grouped { 1 } else { self.batch }
    }

    pub(crate) fn output_shape(&self) -> [usize; 3] {
        [self.matrices(), self.m, self.columns()]
    }

    /// The shapes in which A, B, the bias and the addend are stored. One that is not used has no elements.
    pub(crate) fn shapes(&self) -> [[usize; 3]; 4] {
        let Self { batch, m, n, k, transposed: [a, b], .. } = *self;
        [
            if a { [self.matrices(), k, m] } else { [self.matrices(), m, k] },
            if b { [batch, n, k] } else { [batch, k, n] },
            [1, self.bias.into(), n],
            [self.matrices() * usize::from(self.add), m, n],
        ]
    }

    /// A, B and the epilogue's operands as a call takes them, from views that have those [`shapes`](Self::shapes).
    pub(crate) fn arguments<'a>(
        &self,
        [a, b, bias, add]: [TensorView<'a>; 4],
    ) -> warploom::Result<(TensorView<'a>, TensorView<'a>, Vec<TensorView<'a>>)> {
        let oriented = |view: TensorView<'a>, transposed| if transposed { view.t() } else { view };
        let operands = [self.bias.then(|| bias.reshape([self.n])).transpose()?, self.add.then_some(add)];
        Ok((
            oriented(a, self.transposed[0]),
            oriented(b, self.transposed[1]),
            operands.into_iter().flatten().collect(),
        ))
    }

    /// The product of such views.
    pub(crate) fn product<'a>(&self, views: [TensorView<'a>; 4]) -> warploom::Result<Matmul<'a>> {
        ensure!(self.kind == Kind::Plain, Unsupported, "only the benchmark makes the operands of {self}");
        self.product_with(views, Aid::None)
    }

    /// The same for a product of any kind.
    pub(crate) fn product_with<'a>(
        &self,
        views: [TensorView<'a>; 4],
        aid: Aid<'a>,
    ) -> warploom::Result<Matmul<'a>> {
        let (a, b, operands) = self.arguments(views)?;
        let product = match aid {
            Aid::None => Matmul::new(a, b),
            Aid::Weight(weight) => Matmul::quantized(a, weight),
            Aid::Scales([of_a, of_b]) => Matmul::new(a, b).scales(of_a, of_b),
            Aid::Ends(ends) => Matmul::new(a.reshape([self.m, self.k])?, b).groups(ends),
        };
        let mut product = product.tf32(self.dtype == DType::TF32);
        if self.bias {
            product = product.bias(operands[0]);
        }
        if self.add {
            product = product.add(operands[usize::from(self.bias)]);
        }
        Ok(match self.activation_name() {
            Some(name) => product.activation(name.parse()?),
            None => product,
        })
    }

    /// The product with no data, which can be planned but not run.
    pub(crate) fn planned(&self) -> warploom::Result<Matmul<'static>> {
        let [a, b, bias, add] = self.shapes().map(|shape| TensorView::placeholder(self.stored_type(), shape));
        let (Self { batch, m, n, k, dtype, .. }, blocks) = (*self, self.k.div_ceil(BLOCK));
        let scales = |shape: [usize; 2]| TensorView::placeholder(DType::F32, shape).map(TensorView::t);
        let aid = match self.kind {
            Kind::Plain => Aid::None,
            Kind::Int4 => Aid::Weight(QuantizedView::placeholder(Quantization::INT4, dtype, [n, k])?),
            Kind::Scaled => Aid::Scales([scales([blocks, m])?, scales([n.div_ceil(BLOCK), blocks])?]),
            Kind::Grouped => Aid::Ends(TensorView::placeholder(DType::I32, [batch])?),
        };
        self.product_with([a?, b?, bias?, add?], aid)
    }

    /// Multiplications and additions.
    pub(crate) fn operations(&self) -> f64 {
        [2, self.matrices(), self.m, self.n, self.k].map(|size| size as f64).iter().product()
    }

    /// The bytes that are read or written once.
    pub(crate) fn bytes(&self) -> usize {
        let bytes =
            |shape: [usize; 3], dtype: DType| shape.iter().product::<usize>() * dtype.bytes() as usize;
        let mut inputs = self.shapes().map(|shape| bytes(shape, self.dtype));
        if self.kind == Kind::Int4 {
            inputs[1] = self.n * self.k / 2 + inputs[1] / BLOCK;
        }
        inputs.iter().sum::<usize>() + bytes(self.output_shape(), self.dtype.output_type())
    }

    pub(crate) fn layout(&self) -> String {
        self.transposed.map(|transposed| if transposed { 't' } else { 'n' }).iter().collect()
    }

    pub(crate) fn epilogue(&self) -> String {
        let steps =
            [self.bias.then(|| "bias".into()), self.add.then(|| "add".into()), self.activation_name()];
        steps.into_iter().flatten().collect::<Vec<_>>().join("+")
    }

    fn activation_name(&self) -> Option<String> {
        self.activation.map(|activation| match (self.gated, activation) {
            (true, Activation::Silu) => "swiglu".into(),
            (true, _) => "geglu".into(),
            (false, _) => activation.to_string(),
        })
    }

    /// A suite of this problem alone.
    pub(crate) fn to_suite(self) -> String {
        let Self { batch, m, n, k, dtype, .. } = self;
        format!(
            "{}\n{},{batch},{m},{n},{k},{dtype},{},{},\n",
            COLUMNS.join(","),
            KINDS.iter().find(|(_, kind)| *kind == self.kind).map_or("", |(name, _)| name),
            self.layout(),
            self.epilogue()
        )
    }

    fn parse<'a>(field: impl Fn(&str) -> &'a str) -> Result<Self, String> {
        let size = |name: &str| match (name, field(name)) {
            ("batch", "") => Ok(1),
            (_, text) => text
                .parse()
                .ok()
                .filter(|&size: &usize| size > 0)
                .ok_or_else(|| format!("{name} must be a whole number above 0, not {text:?}")),
        };
        let transposed = match &*field("layout").to_ascii_lowercase() {
            "nn" | "" => [false, false],
            "nt" => [false, true],
            "tn" => [true, false],
            "tt" => [true, true],
            other => return Err(format!("the layout is nn, nt, tn or tt, not {other:?}")),
        };
        let [batch, m, n, k] = [size("batch")?, size("m")?, size("n")?, size("k")?];
        let fits =
            |[x, y]: [usize; 2]| (x as u128 * y as u128).saturating_mul(batch as u128) <= MOST_ELEMENTS;
        if ![[m, k], [k, n], [m, n]].into_iter().all(fits) {
            return Err(format!("{batch}x{m}x{n}x{k} has an operand of over 2^40 elements"));
        }
        let dtype = field("dtype").parse().map_err(|error: warploom::Error| error.to_string())?;
        let named = KINDS.iter().find(|(name, _)| field("group").split('-').next() == Some(name));
        let kind = named.map_or(Kind::Plain, |&(_, kind)| kind);
        if kind != Kind::Plain && (transposed != [false, true] || batch > 1 && kind != Kind::Grouped) {
            return Err(format!(
                "the group {:?} is for linear layers: layout nt, and no batch but of experts",
                field("group")
            ));
        }
        Self { kind, ..Self::plain([batch, m, n, k], dtype, transposed) }.with_epilogue(field("epilogue"))
    }

    fn plain([batch, m, n, k]: [usize; 4], dtype: DType, transposed: [bool; 2]) -> Self {
        Self {
            kind: Kind::Plain,
            batch,
            m,
            n,
            k,
            dtype,
            transposed,
            bias: false,
            add: false,
            activation: None,
            gated: false,
        }
    }

    fn with_epilogue(mut self, text: &str) -> Result<Self, String> {
        for step in text.to_ascii_lowercase().split('+').map(str::trim).filter(|step| !step.is_empty()) {
            match step {
                _ if self.activation.is_some() => {
                    return Err(format!("in {text:?}, the activation must come last"));
                }
                "bias" => self.bias = true,
                "add" => self.add = true,
                "swiglu" => (self.activation, self.gated) = (Some(Activation::Silu), true),
                "geglu" => (self.activation, self.gated) = (Some(Activation::Gelu), true),
                name => {
                    self.activation = Some(name.parse().map_err(|error| format!("{error}; or bias, or add"))?)
                }
            }
        }
        if self.gated && (self.add || !self.n.is_multiple_of(2)) {
            return Err(format!("{text:?} is gated, so it needs an even n and takes no add"));
        }
        Ok(self)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, m, n, k, dtype, .. } = self;
        let batch = if *batch > 1 { format!("{batch}x") } else { String::new() };
        f.pad(format!("{batch}{m}x{n}x{k} {dtype} {} {}", self.layout(), self.epilogue()).trim_end())
    }
}

/// Refuses the name of a group that no row is in.
pub(crate) fn expect_groups(rows: &[Row], names: &[String]) -> Outcome {
    let groups: std::collections::BTreeSet<_> = rows.iter().map(|row| &row.group).collect();
    names.iter().find(|name| !groups.contains(name)).map_or(Ok(()), |unknown| {
        Err(Failure::Usage(format!(
            "the suite has no group {unknown:?}; it has {:?}",
            Vec::from_iter(groups)
        )))
    })
}

/// Reads a CSV file whose first line names its columns.
pub(crate) fn read(path: &Path) -> Outcome<Vec<Row>> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
    text.and_then(|text| parse(&text)).map_err(|why| Failure::Failed(format!("{}: {why}", path.display())))
}

pub(crate) fn parse(text: &str) -> Result<Vec<Row>, String> {
    let mut reader =
        csv::ReaderBuilder::new().flexible(true).trim(csv::Trim::All).from_reader(text.as_bytes());
    let header = reader.headers().map_err(|error| error.to_string())?;
    let mut names: Vec<_> = header.iter().map(str::to_ascii_lowercase).collect();
    while names.pop_if(|name| name.is_empty()).is_some() {}
    let position = |wanted: &str| names.iter().position(|name| name == wanted);
    for (index, name) in names.iter().enumerate() {
        if !COLUMNS.contains(&&**name) || position(name) != Some(index) {
            return Err(format!(
                "the column {name:?} is unknown or repeated; the columns are {}",
                COLUMNS.join(",")
            ));
        }
    }
    if let Some(missing) = ["m", "n", "k", "dtype"].into_iter().find(|name| position(name).is_none()) {
        return Err(format!("the first line must name the columns, and it lacks {missing}"));
    }
    let row = |record: &csv::StringRecord| {
        let field = |name: &str| position(name).and_then(|index| record.get(index)).unwrap_or_default();
        let extra: Vec<_> = record.iter().skip(names.len()).filter(|text| !text.is_empty()).collect();
        // A plan holds commas, which in the last column need no quotes.
        if !extra.is_empty() && position("plan") != Some(names.len() - 1) {
            return Err(format!("it has {} fields for {} columns", record.len(), names.len()));
        }
        let plan = [&[field("plan")], &*extra].concat().join(",");
        let plan = plan.parse().map_err(|error: warploom::Error| error.to_string())?;
        Ok(Row { group: field("group").into(), problem: Problem::parse(field)?, plan })
    };
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record.map_err(|error| error.to_string())?;
        if record.iter().any(|text| !text.is_empty()) {
            rows.push(row(&record).map_err(|why| format!("row {}: {why}", rows.len() + 1))?);
        }
    }
    if rows.is_empty() { Err("it lists no problems".into()) } else { Ok(rows) }
}

/// So many bf16 problems in any layout, with sizes log-uniform from 1 to 16384 and rounded up to a multiple.
pub(crate) fn random(group: &str, count: usize, multiple: usize, seed: u64) -> Vec<Row> {
    // Each multiple has problems of its own.
    let mut random = Random::new(seed ^ (multiple as u64) << 32);
    let row = |_| {
        let exponents = [(); 3].map(|()| random.below(14 << 20) as f64 / f64::from(1 << 20));
        let [m, n, k] =
            exponents.map(|exponent| (exponent.exp2().round() as usize).next_multiple_of(multiple));
        let problem = Problem::plain([1, m, n, k], DType::BF16, [(); 2].map(|()| random.below(2) == 1));
        Row { group: group.into(), problem, plan: Plan::default() }
    };
    (0..count).map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "group,batch,m,n,k,dtype,layout,epilogue,plan\nmlp,1,5,6,7,bf16,nt,bias+gelu,\"atom=mma,stages=3\"\n";

    #[test]
    fn a_suite_as_people_save_it_reads_as_a_clean_one() {
        let saved = "\u{feff}Group, M, N, K, DType, Layout, Epilogue, Plan,,\r\n\r\n\
                     mlp, 5, 6, 7, BFloat16, NT, Bias + GELU, atom=mma, stages=3,,\r\n,,,,\r\n";
        assert_eq!(parse(saved), parse(CLEAN));
        assert_eq!(parse(CLEAN).unwrap()[0].problem.to_string(), "5x6x7 bf16 nt bias+gelu");
    }

    #[test]
    fn a_mistake_is_named_with_its_row() {
        for (right, wrong, cause) in [
            (",5,", ",0,", "row 1: m must be"),
            (",5,", ",18446744073709551615,", "2^40"),
            (",nt,", ",tx,", "\"tx\""),
            ("bias+gelu", "gelu+bias", "must come last"),
            ("bias+gelu", "add+swiglu", "gated"),
            ("m,n,k", "m;n;k", "\"m;n;k\""),
            ("batch", "m", "repeated"),
            (",plan", "", "9 fields for 8 columns"),
        ] {
            let message = parse(&CLEAN.replacen(right, wrong, 1)).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn every_problem_of_the_projects_suite_is_written_back_as_it_was_read() {
        for Row { problem, .. } in parse(include_str!("../../../bench/suite.csv")).unwrap() {
            assert_eq!(parse(&problem.to_suite()).unwrap()[0].problem, problem);
        }
    }

    #[test]
    fn random_sizes_are_seeded_multiples_spread_over_every_scale() {
        let rows = random("random", 200, 8, 1);
        assert!(rows == random("random", 200, 8, 1) && rows != random("random", 200, 8, 2));
        let mut sizes: Vec<_> = rows.iter().flat_map(|Row { problem: p, .. }| [p.m, p.n, p.k]).collect();
        sizes.sort_unstable();
        assert!(sizes.iter().all(|size| size % 8 == 0 && (8..=16384).contains(size)));
        assert!((64..=256).contains(&sizes[300]) && sizes[599] > 12000, "{sizes:?}");
    }
}
