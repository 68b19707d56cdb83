//! Users' own epilogues, against answers worked out by hand.

use warploom::kernel::Fault;
use warploom::{Activation, DType, Device, Expr, Matmul, Tensor, TensorView, TensorViewMut};

const ONE: [f32; 1] = [1.0];

fn view<T: warploom::Element>(elements: &[T], shape: impl AsRef<[usize]>) -> TensorView<'_> {
    TensorView::from_slice(elements, shape).unwrap()
}

fn parsed(text: &str) -> Expr {
    text.parse().unwrap()
}

/// A product whose sums are these, in one row.
fn sums(values: &[f32]) -> Matmul<'_> {
    Matmul::new(view(&ONE, [1, 1]), view(values, [1, values.len()]))
}

/// A product whose sums are `[[1, 2, 3], [-10, -20, -30]]`.
fn two_rows() -> Matmul<'static> {
    Matmul::new(view(&[1.0_f32, -10.0], [2, 1]), view(&[1.0_f32, 2.0, 3.0], [1, 3]))
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().to_vec().unwrap()
}

/// The CPU's results, which simulated GPUs must give too.
fn results(matmul: Matmul) -> Vec<Tensor> {
    let results = matmul.run_all().unwrap();
    let text = |results: &[Tensor]| format!("{:?}", results.iter().map(numbers).collect::<Vec<_>>());
    for target in ["sm_90a", "gfx942", "vulkan"] {
        let simulation = matmul.simulate(&target.parse().unwrap()).unwrap();
        assert_eq!(simulation.report.findings, [], "{target}");
        assert_eq!(text(&simulation.outputs), text(&results), "{target}");
    }
    results
}

fn result(matmul: Matmul) -> Vec<f64> {
    numbers(&results(matmul)[0])
}

fn refusal(matmul: Matmul) -> String {
    matmul.run_all().unwrap_err().to_string()
}

#[test]
fn expressions_follow_ieee_and_numpy() {
    let infinity = f64::INFINITY;
    for (text, want) in [
        ("1 / acc", [-0.5, infinity, 0.25]),
        ("max(sqrt(acc), 1)", [f64::NAN, 1.0, 2.0]),
        ("where(sqrt(acc), 7, log(acc))", [7.0, -infinity, 7.0]),
        ("(column - 2) // 2 + (column - 1) % -3 * 10 + column // 0", [-11.0, -1.0, -20.0]),
        ("i8(acc * 50 + 0.5) + bf16(257 + acc * 0)", [156.0, 256.0, 383.0]),
        ("(16777217 + column) % 2", [1.0, 0.0, 1.0]),
        ("(column - 1) // (column - 1) + (column - 7) // (2 * column - 1)", [8.0, -6.0, -1.0]),
    ] {
        let got = result(sums(&[-2.0, 0.0, 4.0]).epilogue(parsed(text)));
        assert_eq!(format!("{got:?}"), format!("{want:?}"), "{text}");
    }
}

#[test]
fn an_unsigned_product_goes_below_zero_where_it_meets_a_sign() {
    let product = || Matmul::new(view(&[1_u8], [1, 1]), view(&[1_u8, 5], [1, 2])).out_dtype(DType::F32);
    assert_eq!(result(product().bias(view(&[-3, -3], [2]))), [-2.0, 2.0]);
    assert_eq!(result(product().alpha(-1.0)), [-1.0, -5.0]);
    assert_eq!(result(product().epilogue(parsed("relu(acc - 3)"))), [0.0, 2.0]);
    assert_eq!(result(product().epilogue(parsed("acc > -1"))), [1.0, 1.0]);
    assert_eq!(result(product().epilogue(parsed("acc * 536870912"))), [536870912.0, 2684354560.0]);

    let (least, limit) = (parsed("acc, row_max(-acc * 3000000000)"), view(&[u32::MAX - 1], []));
    assert_eq!(numbers(&results(product().epilogue(least))[1]), [-3e9]);
    assert_eq!(
        result(Matmul::new(view(&[1_u32], [1]), view(&[3_u32], [1])).add(limit).alpha(-1.0)),
        [4294967291.0]
    );

    // A sum past the range of i32 keeps its value.
    let full = vec![u8::MAX; 40_000];
    let long = Matmul::new(view(&full, [40_000]), view(&full, [40_000])).out_dtype(DType::I64);
    assert_eq!(result(long.clone()), [2_601_000_000.0]);
    assert_eq!(result(long.bias(view(&[0], []))), [2_601_000_000.0]);
}

#[test]
fn the_three_layouts_of_a_gated_weight_agree() {
    let halves = sums(&[19.0, 38.0, 2.0, 3.0]).bias(view(&[1.0_f32, 2.0, 3.0, 4.0], [4]));
    let interleaved =
        sums(&[19.0, 2.0, 38.0, 3.0]).bias(view(&[1.0_f32, 3.0, 2.0, 4.0], [4])).interleaved(true);
    let separate =
        sums(&[19.0, 38.0]).up(view(&[2.0_f32, 3.0], [1, 2])).bias(view(&[1.0_f32, 2.0, 3.0, 4.0], [4]));
    for matmul in [halves, interleaved, separate] {
        for activation in [Activation::Swiglu, Activation::Geglu] {
            assert_eq!(result(matmul.clone().activation(activation)), [100.0, 280.0]);
        }
    }
    let clamped = parsed("min(gate, 7) * (clamp(up, -7, 7) + 1)");
    assert_eq!(result(sums(&[9.0, -8.0, 2.0, 3.0]).interleaved(true).epilogue(clamped)), [-42.0, 8.0]);
}

#[test]
fn each_result_has_its_own_type_and_shape() {
    let text = "h = acc / 4; i8(h), h, row_sum(acc), f16(column_max(acc)), total_absmax(acc)";
    let results = results(two_rows().epilogue(parsed(text)));
    let got: Vec<_> = results.iter().map(|it| (it.dtype(), it.shape().to_vec(), numbers(it))).collect();
    let want = [
        (DType::I8, vec![2, 3], vec![0.0, 0.0, 1.0, -2.0, -5.0, -8.0]),
        (DType::F32, vec![2, 3], vec![0.25, 0.5, 0.75, -2.5, -5.0, -7.5]),
        (DType::F32, vec![2], vec![6.0, -60.0]),
        (DType::F16, vec![3], vec![1.0, 2.0, 3.0]),
        (DType::F32, vec![], vec![30.0]),
    ];
    assert_eq!(got, want);
}

#[test]
fn a_reduction_of_nothing_is_its_identity() {
    let empty = Matmul::new(view(&ONE[..0], [0, 1]), view(&ONE, [1, 1]));
    let text = "acc, row_sum(acc), column_sum(acc), column_max(acc), total_absmax(acc)";
    let got: Vec<_> = results(empty.epilogue(parsed(text))).iter().map(numbers).collect();
    assert_eq!(got, [vec![], vec![], vec![0.0], vec![f64::NEG_INFINITY], vec![0.0]]);
}

#[test]
fn a_batch_against_one_weight_keeps_its_rows_and_matrices_apart() {
    let product = Matmul::new(view(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2, 1]), view(&ONE, [1, 1]));
    assert_eq!(
        result(product.clone().epilogue(parsed("acc + 10 * row + 100 * batch"))),
        [1.0, 12.0, 103.0, 114.0]
    );
    assert_eq!(numbers(&results(product.epilogue(parsed("acc, total_sum(acc)")))[1]), [3.0, 7.0]);
}

#[test]
fn reductions_over_many_tiles_pass_the_check_and_a_wrong_one_does_not() {
    let [a, b] =
        [[500, 8], [8, 1100]].map(|shape| Tensor::random(&Device::cpu(), DType::I8, shape, 1).unwrap());
    let product = Matmul::new(&a, &b).epilogue(parsed("acc, row_sum(acc), column_sum(acc), total_sum(acc)"));
    let mut results = results(product.clone());
    product.check_all(&results).unwrap();
    results[2].as_bytes_mut().unwrap()[4 * 1099] ^= 1;
    assert!(
        product
            .check_all(&results)
            .unwrap_err()
            .to_string()
            .contains("output 2, batch 0, row 0, column 1099")
    );
}

#[test]
fn an_address_map_writes_only_what_is_valid_and_in_range() {
    assert_eq!(
        result(two_rows().epilogue(parsed("scatter(acc, 2 * column + row, column >= row)"))),
        [1.0, 0.0, 2.0, -20.0, 3.0, -30.0]
    );
    let mut output = [9.0_f32; 7];
    let scatter = two_rows()
        .epilogue(parsed("scatter(acc, start + column)"))
        .operand("start", view(&[-1_i64, 3], [2, 1]));
    scatter.run_into(TensorViewMut::from_slice(&mut output[1..6], [5]).unwrap()).unwrap();
    assert_eq!(output, [9.0, 2.0, 3.0, 9.0, -10.0, -20.0, 9.0]);
}

#[test]
fn the_simulator_reports_a_collision_within_one_thread_and_after_a_split() {
    let a = Tensor::random(&Device::cpu(), DType::F16, [64, 64], 1).unwrap();
    let product = Matmul::new(&a, &a).epilogue(parsed("scatter(acc, 64 * row + max(column, 1))"));
    for plan in ["store=direct", "store=staged", "split=2,reduce=global"] {
        let simulation = product.clone().plan(plan.parse().unwrap()).simulate(&"sm_80".parse().unwrap());
        assert_eq!(simulation.unwrap().report.findings[0].fault, Fault::Collision, "{plan}");
    }
}

#[test]
fn operands_that_come_ahead_meet_their_own_sums() {
    let random = |dtype, shape: [usize; 2], seed| Tensor::random(&Device::cpu(), dtype, shape, seed).unwrap();
    let [a, b] = [random(DType::BF16, [264, 136], 1), random(DType::BF16, [136, 272], 2)];
    let [x, y] = [random(DType::BF16, [264, 272], 3), random(DType::I8, [272, 272], 4)];
    let turned = y.t().narrow(0, 0..264).unwrap();
    let product = Matmul::new(&a, &b)
        .epilogue(parsed("acc * x + y"))
        .operand("x", &x)
        .operand("y", turned)
        .core_limit(2);
    for plan in
        ["atom=wgmma,tile=128x256x64,defer=yes", "atom=wgmma,multicast=2x1,swap=yes", "atom=mma,store=staged"]
    {
        let product = product.clone().plan(format!("ahead=yes,{plan}").parse().unwrap());
        let simulation = product.simulate(&"sm_90a".parse().unwrap()).unwrap();
        assert_eq!(simulation.report.findings, [], "{plan}");
        product.check_all(&simulation.outputs).unwrap();
    }
}

#[test]
fn outputs_and_operands_share_a_warps_slots_with_no_race() {
    let random = |dtype, shape: [usize; 2], seed| Tensor::random(&Device::cpu(), dtype, shape, seed).unwrap();
    let [a, b] = [random(DType::BF16, [264, 72], 1), random(DType::BF16, [72, 392], 2)];
    let [x, y] = [random(DType::BF16, [264, 392], 3), random(DType::F16, [392, 264], 4)];
    let pingpong = "pingpong=yes,tile=128x192x64,ahead=yes";
    for (text, plan) in [
        ("acc * x", pingpong),
        ("acc * x", "pingpong=yes,tile=64x64x64,ahead=yes,multicast=2x1"),
        ("acc + x, acc", pingpong),
        ("acc * x + y, f32(acc), e4m3(x)", pingpong),
        ("acc * x + y", "pingpong=yes,tile=64x256x64,ahead=yes,swap=yes"),
        ("acc, -acc, abs(acc)", "pingpong=yes,tile=128x192x64"),
        ("acc + x, acc", "pingpong=no,tile=128x256x64,defer=yes"),
        ("acc, f32(acc)", "pingpong=no,store=shifted,defer=yes"),
    ] {
        let mut product = Matmul::new(&a, &b).epilogue(parsed(text)).core_limit(2);
        for (name, operand) in
            [("x", x.view()), ("y", y.t())].into_iter().filter(|(name, _)| text.contains(name))
        {
            product = product.operand(name, operand);
        }
        let product = product.plan(format!("atom=wgmma,{plan}").parse().unwrap());
        let simulation = product.simulate(&"sm_90a".parse().unwrap()).unwrap();
        assert_eq!(simulation.report.findings, [], "{text} under {plan}");
        product.check_all(&simulation.outputs).unwrap();
    }
}

#[test]
fn throttling_an_activation_changes_no_bit() {
    let random = |shape: [usize; 2], seed| Tensor::random(&Device::cpu(), DType::BF16, shape, seed).unwrap();
    let (a, b, x) = (random([70, 768], 1), random([768, 72], 2), random([70, 72], 3));
    let product =
        Matmul::new(&a, &b).epilogue(parsed("gelu(acc / 16) * gelu_tanh_slope(x)")).operand("x", &x);
    // Only ping-pong throttles, and only with so long a K.
    let [throttled, free] = ["yes", "no"].map(|pingpong| {
        let plan = format!("atom=wgmma,tile=64x64x64,swap=no,split=1,pingpong={pingpong}");
        let simulation = product.clone().plan(plan.parse().unwrap()).simulate(&"sm_90a".parse().unwrap());
        simulation.unwrap().outputs[0].to_dtype(DType::F32).unwrap().to_vec::<f32>().unwrap()
    });
    assert_eq!(throttled, free);
}

#[test]
fn a_gathered_row_that_does_not_exist_is_zeros() {
    let product = two_rows().gather_rows(view(&[1_i64, -1, 2, 1 << 32], [4])).bias(view(&ONE, [1]));
    assert_eq!(result(product)[..], [[-9.0, -19.0, -29.0], [1.0; 3], [1.0; 3], [1.0; 3]].concat());
}

#[test]
fn what_does_not_fit_is_refused_with_the_numbers() {
    let pair = view(&[1.0_f32, 2.0], [2]);
    for (matmul, message) in [
        (
            two_rows().epilogue(parsed("acc * s")).operand("s", pair),
            "s has shape [2], which does not broadcast to the output's [2, 3]",
        ),
        (
            two_rows().gather_rows(view(&[1_u8, 0], [2])),
            "rows holds booleans or u8, which may be a mask; give the rows' indices as i32 or i64",
        ),
        (
            two_rows().gather_rows(view(&[1, 0], [2, 1])),
            "rows has shape [2, 1], but is a vector of indices, or one for each matrix of the batch",
        ),
        (
            Matmul::new(view(&[1_i8], [1, 1]), view(&[1_i8], [1, 1]))
                .epilogue(parsed("max(acc, -3000000000)")),
            "-3000000000 does not fit i32, in which this product's epilogue runs",
        ),
        (
            Matmul::new(view(&[1_u32], [1, 1]), view(&[1_u32], [1, 1]))
                .epilogue(parsed("min(acc, 65536 ** 2)")),
            "4294967296 does not fit u32, in which this product's epilogue runs",
        ),
        (two_rows().activation(Activation::Swiglu), "a gated product pairs B's columns, but B has 3"),
        (
            Matmul::new(pair, pair).up(pair).activation(Activation::Swiglu),
            "a gated product pairs columns, but B is a vector",
        ),
        (
            sums(&[0.0; 4]).activation(Activation::Geglu).bias(pair),
            "bias has shape [2], which does not broadcast to gate and up together, [1, 4]",
        ),
        (
            two_rows().epilogue(Expr::acc()).alpha(2.0),
            "alpha cannot be combined with an epilogue; write it into the expression",
        ),
        (
            two_rows().epilogue(Expr::acc()).scalar("row", 1.0),
            "\"row\" is built into epilogues; give the operand another name",
        ),
        (two_rows().gather_rows(pair), "rows holds f32, but indices are integers"),
        (
            two_rows().epilogue(parsed("f16(acc)")).out_dtype(DType::F32),
            "out holds f32, but the epilogue casts it to f16",
        ),
    ] {
        assert_eq!(refusal(matmul), message);
    }
}

#[test]
fn a_warp_loads_a_bias_of_any_type_and_stride_once_a_tile() {
    let zeros = |shape| Tensor::zeros(&Device::cpu(), DType::F16, shape).unwrap();
    let (a, b, values) = (zeros([128, 16]), zeros([16, 192]), (0..400).map(|at| f64::from(at % 13)));
    let values: Vec<_> = values.collect();
    let plans = [
        ("sm_90a", "atom=wgmma,tile=128x208x64,pingpong=yes,store=tma,swap=no"),
        ("sm_80", "atom=mma,tile=128x256x32,warps=2x4x1,store=direct,swap=no"),
    ];
    for (dtype, stride) in [(DType::F32, 1), (DType::BF16, 1), (DType::BF16, 2), (DType::I8, 1)] {
        let stored = view(&values, [400]).to_dtype(dtype).unwrap();
        let bias = stored.view().as_strided([192], [stride], 0).unwrap();
        for (target, plan) in plans {
            let product = Matmul::new(&a, &b).bias(bias).plan(plan.parse().unwrap());
            let simulation = product.simulate(&target.parse().unwrap()).unwrap();
            let want: Vec<_> = (0..128 * 192).map(|at| values[at % 192 * stride as usize]).collect();
            assert_eq!(numbers(&simulation.outputs[0]), want, "{dtype} on {target}");

            let traffic = simulation.report.into_result().unwrap().traffic;
            let loads = traffic.iter().filter(|line| line.operation == "load");
            let warps_of_a_column = if target == "sm_80" { 2 } else { 4 };
            let bytes = warps_of_a_column * 192 * u64::from(dtype.bytes());
            assert_eq!(loads.map(|line| line.global_bytes).sum::<u64>(), bytes, "{dtype} on {target}");
        }
    }
}

#[test]
fn a_row_s_logsumexp_is_planned_along_the_kernel_s_rows() -> warploom::Result<()> {
    let [a, b] = [[3488, 2224], [2224, 5744]].map(|shape| TensorView::placeholder(DType::BF16, shape));
    let product = Matmul::new(a?, b?).epilogue("acc, row_logsumexp(acc)".parse()?);
    let plan = product.best_plan(&"sm_90a".parse()?)?.to_string();
    assert!(plan.contains("swap=no"), "{plan}");
    Ok(())
}
