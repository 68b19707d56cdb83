use super::random::Vocabulary;
use super::*;
use crate::random::Random;
use crate::{Node, Result, Scalar, fuzz};

const NAMES: [(&str, Binding); 5] = [
    ("bias", Binding::Tensor(DType::F32, &[8])),
    ("row_scale", Binding::Tensor(DType::BF16, &[4, 1])),
    ("rows", Binding::Tensor(DType::I32, &[4])),
    ("table", Binding::Tensor(DType::F32, &[9, 8])),
    ("width", Binding::Scalar(Scalar::Integer(7))),
];

fn parse(text: &str) -> Expr {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn compile(text: &str, compute: DType) -> Result<Compiled> {
    text.parse::<Expr>()?.compile(&NAMES, compute)
}

fn refusal(text: &str) -> String {
    compile(text, DType::F32).expect_err(text).to_string()
}

#[test]
fn text_and_operators_spell_the_same_expression() {
    let scaled = Expr::acc() * Expr::named("row_scale") + Expr::named("bias");
    assert_eq!(parse("30 * tanh((acc * row_scale + bias) / 30)"), 30 * (scaled / 30).tanh());
    assert_eq!(
        parse("where(column <= row, acc, -inf)"),
        Expr::column().le(Expr::row()).select(Expr::acc(), f64::NEG_INFINITY)
    );
    assert_eq!(
        parse("acc, f32(row_absmax(acc))"),
        Expr::acc().also(Expr::acc().absmax(Per::Row).cast(DType::F32))
    );
}

#[test]
fn operators_bind_as_in_python() {
    for (text, meaning) in [
        ("a - b - c * d / e", "(a - b) - ((c * d) / e)"),
        ("pow(a, 3) * rsqrt(b)", "(a * a * a) * (1 / sqrt(b))"),
        ("-a ** 2 * -b", "(-(a * a)) * (-b)"),
        ("not a < b + 1 or c and d", "(not (a < (b + 1))) or (c and d)"),
        ("a // 2 % 3", "(a // 2) % 3"),
        ("1e-3-.5+1_000", "0.001 - 0.5 + 1000"),
        ("swiglu(acc + b)", "silu(gate(acc + b)) * up(acc + b)"),
        ("b = b + 1; b = b * b; b", "(b + 1) * (b + 1)"),
    ] {
        assert_eq!(parse(text), parse(meaning), "{text}");
    }
}

#[test]
fn line_ends_marks_and_comments_do_not_matter() {
    for end in ["\n", "\r\n", "\r"] {
        let text = "\u{feff}\nh = acc +\n\tbias\u{a0} # the sum\n\nmax(h,\n0),\nh;\n".replace('\n', end);
        assert_eq!(parse(&text), parse("max(acc + bias, 0), acc + bias"));
        assert!(refusal(&format!("é = acc{end}é + $")).starts_with("epilogue, line 2, column 5: "));
    }
}

#[test]
fn mistakes_are_named_and_placed() {
    for (text, message) in [
        ("", "epilogue, column 1: expected a result, found the end"),
        ("acc + * 2", "epilogue, column 7: expected a value, found \"*\""),
        ("tanh(acc", "epilogue, column 9: expected \",\" or \")\", found the end"),
        ("acc bias", "epilogue, column 5: expected an operator, found \"bias\""),
        ("2acc", "epilogue, column 1: \"2acc\" is not a number"),
        ("acc − 1", "epilogue, column 5: unexpected '−'; a minus is written -"),
        ("0 < acc < 1", "epilogue, column 9: comparisons do not chain; join two with and"),
        ("clamp(acc, 1)", "epilogue, column 1: clamp takes 3 arguments, not 2"),
        ("1 + tahn(acc)", "epilogue, column 5: unknown function \"tahn\"; did you mean \"tanh\"?"),
        ("power(acc, 2)", "epilogue, column 1: unknown function \"power\"; write pow(x, y)"),
        ("float16(acc)", "epilogue, column 1: unknown function \"float16\"; write f16(x)"),
        ("gelu_new(acc)", "epilogue, column 1: unknown function \"gelu_new\"; write gelu_tanh(x)"),
        ("acc * 1,5", "epilogue, column 8: write a point in a number, or a space between two results"),
        ("gelu-tanh(acc)", "epilogue, column 1: in an epilogue, gelu-tanh is written gelu_tanh"),
        ("acc * rowscale", "unknown name \"rowscale\" in the epilogue; did you mean \"row_scale\"?"),
        ("acc % 2", "// and % are for integers, such as row and column, but here they meet f32"),
        ("gate + acc", "in a gated epilogue, acc has twice the output's columns; write gate or up"),
    ] {
        assert_eq!(refusal(text), message);
    }
    assert!(refusal("acc if acc > 0 else 0").ends_with("write where(condition, x, y)"));
    assert!(refusal("torch.relu(acc)").ends_with("as in relu(x)"));
    assert!(refusal("scatter(row_sum(acc), row)").contains("cannot be scattered"));
    assert!(refusal("table[row]").starts_with("table has shape [9, 8], but 1 index;"));
    assert!(refusal("table[row, column, batch]").contains("after one index or two"));
    assert!(refusal("table[row, acc]").starts_with("indices are made of row"));
    assert!(refusal("table[row, :]").ends_with("not a slice"));
    assert!(refusal("width[0]").contains("is a number"));
    assert!(refusal("acc[row, 0]").contains("only an operand is indexed"));
    assert!(refusal("h = acc; (h)[0]").contains("only an operand is indexed"));
    assert!(refusal("gate(partner(acc, 1))").contains("stands outside gate"));
    for count in ["0", "-1", "width", "2.0", "4294967296"] {
        assert!(refusal(&format!("partner(acc, {count})")).ends_with("a constant such as 64"));
        assert!(refusal(&format!("head_sum(acc, {count})")).ends_with("a constant such as 64"));
    }
    assert!(refusal("acc / row_sum(acc)").contains("whole result"));
    assert!(refusal("scatter(acc, row / 2)").contains("divide with //"));
    assert!(refusal("swiglu(gate)").contains("inside each other"));
}

#[test]
fn every_limit_is_refused() {
    assert!(refusal(&"(".repeat(16_000)).ends_with("nested more than 64 deep"));
    assert!(refusal(&"-".repeat(16_000)).ends_with("nested more than 64 deep"));
    assert!(refusal(&" ".repeat(20_000)).ends_with("the limit is 16384"));
    assert!(refusal(&("h = acc;".to_owned() + &"h = h * h;".repeat(300) + "h")).contains("more than 256"));
    assert!(refusal(&["acc"; 9].join(",")).contains("more than 8 results"));
    let butterflies = (0..4).fold(Expr::acc(), |x, bit| x.clone().partner(1 << bit) + x);
    assert!(
        butterflies.compile(&[], DType::F32).unwrap_err().to_string().contains("more than 7 other columns")
    );
    assert!(Expr::acc().partner(0).compile(&[], DType::F32).unwrap_err().to_string().contains("at least 1"));
    let endless = (0..100_000).fold(Expr::acc(), |sum, _| &sum + &sum);
    assert!(endless.compile(&[], DType::F32).unwrap_err().to_string().contains("more than 256"));
    let largest = (0..255).fold(Expr::acc(), |sum, _| &sum + &sum);
    assert_eq!(largest.compile(&[], DType::F32).unwrap().graph.nodes().len(), 256);
}

#[test]
fn integers_stay_integers_until_they_meet_a_float() {
    let dtype = |text| compile(text, DType::I8).unwrap().dtype;
    assert_eq!(["clamp(acc // width, -8, 7) + rows", "f32(acc)"].map(dtype), [DType::I32; 2]);
    assert_eq!(["acc / 2", "acc * 2.0", "acc + bias", "exp(acc)"].map(dtype), [DType::F32; 4]);
    let graph = compile("acc * (column // width)", DType::BF16).unwrap().graph;
    let indices: Vec<_> = graph.steps().map(|(id, _)| graph.is_index(id)).collect();
    assert_eq!(indices, [false, true, true, true, false, false]);
}

#[test]
fn a_gated_operand_is_read_as_its_two_halves() {
    let compiled = compile("swiglu(acc + bias) * row_scale", DType::F32).unwrap();
    let operands: Vec<_> = compiled.operands.iter().map(|read| (read.name, read.half)).collect();
    assert_eq!(operands, [(0, Some(Half::Gate)), (0, Some(Half::Up)), (1, None)]);
    assert!(compiled.graph.nodes().contains(&Node::Up));
}

#[test]
fn a_partner_is_pushed_down_to_the_sums_and_to_operands_that_have_columns() {
    let Compiled { graph, operands, tables, .. } =
        compile("partner(acc * row_scale + bias, 4)", DType::F32).unwrap();
    assert_eq!(graph.partners, [crate::Partner { is_up: false, distances: vec![4] }]);
    assert_eq!((operands[0].name, tables[0].name, tables[0].broadcasts), (1, 0, true));
    assert!(compile("partner(partner(acc, 4), 4)", DType::F32).unwrap().graph.is_identity());
}

#[test]
fn a_function_is_coarse_only_where_no_stored_result_could_show_it() {
    let coarse = |text: &str| {
        let Compiled { graph, results, .. } = compile(text, DType::BF16).unwrap();
        let mut problem =
            crate::Problem { epilogue: graph, ..crate::Problem::dense(DType::BF16, &[], [4, 8, 2]) };
        problem.output.dtype = results[0].0.dtype.unwrap_or(DType::BF16);
        for &(Output { dtype, reduction, .. }, node, _) in &results[1..] {
            let matrix = crate::Matrix::dense(dtype.unwrap_or(DType::BF16), &[], [4, 8]);
            problem.epilogue.extras.push(crate::Extra { node, matrix, reduction, scatter: None });
        }
        problem.coarse_nodes().into_iter().filter(|&is_coarse| is_coarse).count()
    };
    for (text, count) in [
        ("gelu(acc + bias), f32(acc)", 1),
        ("g = gelu_tanh_slope(bias) * acc; g, f32(column_sum(g)), f32(total_absmax(g))", 1),
        ("gelu(gate) * up, gelu_slope(gate) * up", 2),
        ("where(row < 2, -gelu(acc), gelu_tanh(acc))", 2),
        ("gelu(acc) * tanh(acc)", 1),
        ("gelu(acc) ** 2", 0),
        ("gelu(acc) / bias", 1),
        ("1 / gelu(acc)", 0),
        ("gelu(acc) + bias", 0),
        ("f16(gelu(acc))", 0),
        ("gelu(acc), f32(gelu(acc))", 0),
        ("acc, row_sum(gelu(acc))", 0),
        ("gelu(acc), row_logsumexp(gelu(acc))", 0),
        ("where(gelu(acc) < 1, acc, 0)", 0),
    ] {
        assert_eq!(coarse(text), count, "{text}");
    }
}

#[test]
fn damaged_text_is_compiled_or_refused_in_one_line() {
    let mut random = Random::new(7);
    let sample = |index: usize| {
        let vocabulary = Vocabulary {
            sums: &["acc"],
            names: &["rows", "width", "rows[row]"],
            distances: &[1, 4],
            integers: index < 500,
        };
        vocabulary.expression(&mut random, 3)
    };
    let samples: Vec<_> = (0..1000).map(sample).collect();
    samples.iter().for_each(|whole| _ = compile(whole, DType::I8).expect(whole));
    let words = ") ; = ** // e 9e999 # not if h= gate gate( row_sum scatter i64 swiglu where inf [ ] table[ partner head_sum";
    let damaged = fuzz::damaged_text(&samples, words, 3000);
    assert!(damaged.filter(|text| fuzz::is_taken(&compile(text, DType::I8), text)).count() > 100);
}
