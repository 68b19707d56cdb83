use rayon::prelude::*;
use warploom_core::fuzz;

use super::*;

const CLEAN: &str = "\
group,batch,m,n,k,dtype,layout,epilogue,plan
mlp,1,5,6,4096,bf16,nt,bias+gelu,\"atom=mma,stages=3\"
int4,1,1,64,128,f16,nt,,
";

/// The same two problems.
const SAVED: [&str; 6] = [
    "\u{feff}Group, M, N, K, DType, Layout, Epilogue, Plan,,\r\n\r\n\
     mlp, 5, 6,\"4,096\", BFloat16, NT, Bias + GELU, atom=mma, stages=3,,\r\n,,,,\r\nint4,1,64,128,half,nt,None,default",
    "sep=;\rShapes, \"März\r;;;\rgroup;m;n;k;dtype;layout;epilogue;plan\r\
     mlp;5;6;4.096;bf16;nt;bias+gelu;atom=mma,stages=3\rint4;1,00;64;128;f16;nt\r",
    "plan\tk\tn\tm\tdtype\tlayout\tepilogue\tgroup\natom=mma,stages=3\t4\u{a0}096\t6\t5\tbf16\tnt\tbias+gelu\tmlp\n\
     \t128\t64\t1\tf16\tnt\t\tint4\n",
    // pandas writes its index, and makes floats of a column with gaps.
    ",group,batch,m,n,k,dtype,layout,epilogue,plan\n0,mlp,1.0,5,6,4096,torch.bfloat16,nt,bias+gelu,\"atom=mma,stages=3\"\n\
     1,int4,,1,64,128,torch.float16,nt,,\n",
    "# m, n and k\ngroup,m,n,k,dtype,layout,epilogue,plan,,Notes\n# mlp,1,2,3,f32\n\
     mlp,5,6,4096,bf16,nt,bias+gelu,\"atom=mma,stages=3\",,\"=A1, on\ntwo lines\"\nint4,1,64,128,f16,nt\n",
    "group,m,n,k,dtype,layout,epilogue,plan\nmlp,5,6,4096,bf16,nt,bias+gelu,atom=mma,stages=3\n\
     group,m,n,k,dtype,layout,epilogue,plan\nint4,1,64,128,f16,nt,,\n",
];

#[test]
fn a_suite_as_people_save_it_reads_as_a_clean_one() {
    let clean = parse(CLEAN).unwrap();
    assert_eq!(clean[0].problem.to_string(), "5x6x4096 bf16 nt bias+gelu");
    assert_eq!(
        (clean[0].plan.to_string(), clean[1].problem.weight),
        ("atom=mma,stages=3".into(), Some("int4"))
    );
    for text in SAVED {
        let wide = ["\u{feff}", text.trim_start_matches('\u{feff}')].concat();
        let wide: Vec<_> = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!([text.as_bytes(), &wide].map(decode), [Ok(clean.clone()), Ok(clean.clone())], "{text}");
    }
}

#[test]
fn a_group_keeps_its_letters_and_means_the_same_in_any_case() {
    let rows = parse(&CLEAN.replace("int4", "INT4-Bob's").replace("mlp", "CPU")).unwrap();
    assert_eq!((&*rows[1].group, rows[1].problem.weight), ("INT4-Bob's", Some("int4")));
    let chosen =
        |groups: &[String], device: &str| select(rows.clone(), groups, &device.parse().unwrap()).unwrap();
    assert_eq!(chosen(&[], "cpu"), rows[..1]);
    assert_eq!(chosen(&[], "sim:sm_80"), rows[1..]);
    assert_eq!(chosen(&["int4-bob's".into()], "cpu"), rows[1..]);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (right, wrong, cause) in [
        ("\nmlp,1,5,", "\n\n# so\nmlp,1,0,", "line 4: m must be above 0"),
        (",5,", ",18446744073709551615,", "2^40"),
        (",4096,", ",\"4,000\",", "k: \"4,000\" could be 4 or 4000"),
        (",4096,", ",4.10E+03,", "k: \"4.10E+03\" is not a size"),
        (",4096,", ",4,096,", "unknown type \"096\""),
        (",nt,", ",tx,", "\"tx\""),
        ("bias+gelu", "gelu+bias", "must come last"),
        ("bias+gelu", "add+swiglu", "gated"),
        ("layout", "layuot", "line 1: the column \"layuot\" is unknown"),
        ("batch", "M", "two columns are named m"),
        ("dtype", "", "the column dtype is missing"),
        ("m,n,k", "m n k", "commas, semicolons or tabs"),
        (",plan", "", "line 2: \"atom=mma,stages=3\" is in column 9, which has no name"),
        ("epilogue", "", "\"bias+gelu\" is in column 8"),
        ("=3\"", "=3", "inside a quoted cell"),
        ("mlp", "\u{1b}[2J", "printable"),
        ("nt,,\n", "nt,,\n,1,2,64,128,f16,nt\n", "line 4: its group is empty"),
        ("nt,,\n", "nt,,\nTotal\n", "line 4: m is empty"),
    ] {
        let message = parse(&CLEAN.replacen(right, wrong, 1)).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    assert!(parse("m,n,k,dtype,plan,notes\n1,2,3,f16,atom=mma,stages=3").unwrap_err().contains("in quotes"));
    for (row, cause) in
        [("a,nt,int3", "mxfp4"), ("int4,nt,int8", "takes no weight"), ("a,nn,int8", "layout nt")]
    {
        let message = parse(&format!("m,n,k,dtype,group,layout,weight\n1,2,32,f16,{row}")).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    assert!(decode(b"Gr\xf6\xdfe\nm,n,k,dtype\n1,2,3,f32").unwrap_err().contains("CSV UTF-8"));
}

#[test]
fn a_suite_past_a_limit_is_refused() {
    let rows = |count| parse(&("m,n,k,dtype\n".to_owned() + &"1,2,3,f32\n".repeat(count)));
    assert_eq!(rows(MOST_ROWS).unwrap().len(), MOST_ROWS);
    assert_eq!(rows(MOST_ROWS + 1).unwrap_err(), "line 10002: a suite has at most 10000 problems");
    assert_eq!(decode(&vec![b'\n'; MOST_BYTES + 1]).unwrap_err(), "a suite has at most 16 MiB");
    assert_eq!(parse(&",".repeat(70_000)).unwrap_err(), "line 1: a line has at most 65536 bytes");
}

#[test]
fn a_damaged_suite_is_refused_in_one_line_or_written_back_as_it_was_read() {
    let samples = [&SAVED[..], &[include_str!("../../../../bench/suite.csv")]].concat();
    let words = "; \t # m k plan notes fp8 grouped e4m3 i64 tt swiglu add +";
    for bytes in fuzz::damaged(&samples, words, 500) {
        match decode(&bytes) {
            Ok(rows) => rows.into_iter().for_each(|Row { problem, .. }| {
                assert_eq!(Problem::from_line(&problem.to_line()).unwrap(), problem);
                fuzz::is_taken(&problem.planned().and_then(|product| product.outputs().map(drop)), &bytes);
            }),
            Err(why) => assert!(!why.contains(char::is_control), "{why}"),
        }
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

#[test]
fn wide_problems_are_seeded_and_legal_and_have_every_type_layout_format_and_kind() {
    let rows = wide(400, 1);
    assert!(rows == wide(400, 1) && rows != wide(400, 2));
    for Row { group, problem, .. } in &rows {
        problem.planned().and_then(|product| product.outputs()).unwrap();
        let line = problem.to_line().replacen(problem.kind.group(), group, 1);
        assert_eq!(Problem::from_line(&line).as_ref(), Ok(problem));
    }
    let distinct =
        |of: fn(&Problem) -> String| BTreeSet::from_iter(rows.iter().map(|row| of(&row.problem))).len();
    assert_eq!(distinct(|it| it.dtype.to_string()), 7);
    assert_eq!(distinct(Problem::layout), 4);
    assert_eq!(distinct(Problem::epilogue), 9);
    assert_eq!(distinct(|it| format!("{:?} {:?}", it.kind, it.weight)), 11);
    assert!(rows.iter().any(|row| row.problem.m == 1) && rows.iter().any(|row| row.problem.m > 8192));
}

#[test]
fn a_quantised_weight_counts_as_the_bits_of_its_format() {
    let bits = |format: &str| {
        let problem =
            parse(&format!("m,n,k,dtype,layout,weight\n1,4096,4096,bf16,nt,{format}")).unwrap()[0].problem;
        let activations_and_output = 2 * 4096 * 2;
        (problem.bytes() - activations_and_output) as f64 * 8.0 / (4096.0 * 4096.0)
    };
    assert_eq!(["int4", "int4-a8", "mxfp4", "fp8"].map(bits), [4.125, 4.125, 4.5, 8.125]);
    assert_eq!(["q2_k", "q4_0", "q4_k", "q8_0"].map(bits), [2.625, 4.5, 4.625, 8.5]);
}

#[test]
fn the_default_plan_of_each_wide_problem_builds_for_hopper() {
    let target = "sm_90a".parse().unwrap();
    wide(200, 1).par_iter().for_each(|Row { problem, .. }| {
        let built = problem.planned().and_then(|product| product.emit(&target));
        assert!(built.is_ok(), "{}: {built:?}", problem.to_line());
    });
}
