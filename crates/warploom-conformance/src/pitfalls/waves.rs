//! A last wave that leaves SMs idle, and stream-K, which shares it.

use warploom::DType::{BF16, E4M3, F16, F32, F64, I8};
use warploom::{ErrorKind, Matmul, Plan, Quantization, QuantizedWeight, Result, Tensor};
use warploom_core::{ensure, error};

use crate::Suite;
use crate::case::Case;
use crate::operand::{Operand, Values};
use crate::quantized::Quantized;

super::rows![
    a_shared_wave_adds_each_term_once,
    a_shared_wave_keeps_each_terms_scale,
    groups_share_whatever_last_wave_they_make,
    a_batch_invariant_product_shares_its_waves_and_keeps_its_bits,
];

/// Tiles and SMs: several helpers for a tile, several tiles for a helper, stretches that cross from tile to tile, and each
/// of those after a whole wave.
const WAVES: [(usize, u32); 6] = [(1, 4), (3, 4), (2, 5), (5, 4), (7, 4), (8, 5)];

/// `choices` with stream-K, if the device has it.
fn streamed(suite: &Suite, choices: &str) -> Result<Plan> {
    let probe = Case::ones(BF16, &[], [64; 3]);
    let text = format!("{choices},streamk=yes");
    match suite.device.target().map(|target| probe.best_plan(&target, "streamk=yes".parse()?)) {
        Some(Err(failure)) if failure.kind() != ErrorKind::Unsupported => Err(failure),
        Some(Ok(_)) => text.parse(),
        _ => Ok(Plan::default()),
    }
}

fn a_shared_wave_adds_each_term_once(suite: &Suite) -> Result<()> {
    let kinds = [
        (BF16, "tile=64x32x64,defer=yes", [64, 32, 7000], 1),
        (F16, "tile=128x16x64,warps=8x1x1,stages=3,lead=2", [128, 16, 5120], 1),
        (BF16, "tile=64x16x64,defer=no", [128, 16, 8008], 2),
        (I8, "tile=64x16x128,atom=mma", [64, 16, 16000], 1),
        (F32, "tile=32x32x32,atom=fma", [32, 32, 5000], 1),
        (F64, "tile=32x32x16", [32, 32, 2500], 1),
    ];
    for (index, (dtype, choices, [m, n, k], cluster)) in kinds.into_iter().enumerate() {
        let plan = streamed(suite, &format!("{choices},multicast={cluster}x1,swap=no,blocks=1"))?;
        for (wave, (tiles, sms)) in WAVES.into_iter().enumerate() {
            let case = Case::ones(dtype, &[], [m * tiles - 3, n, k]).with(|case| {
                case.a.values = Values::Integers(1);
                case.b =
                    Operand { strides: vec![1, k as isize], values: Values::Integers(2), ..case.b.clone() };
                case.output.dtype = dtype.sum_type();
                (case.core_limit, case.constant_weight) = (Some(sms * cluster), tiles % 2 == 1);
            });
            let case = Case { plan: plan.clone(), ..case };
            if let Some(target) = suite.device.target().filter(|_| plan != Plan::default()) {
                let is_shared = case.explanation(&target)?.contains("help with the last wave");
                ensure!(is_shared, Internal, "{case} is too short to be shared under {plan}");
            }
            if !suite.is_emulated || wave == index {
                case.verify(suite)?;
            }
        }
    }
    Ok(())
}

fn a_shared_wave_keeps_each_terms_scale(suite: &Suite) -> Result<()> {
    const K: usize = 8192;
    let normals = |dtype, shape: [usize; 2]| Operand::dense(dtype, &shape, Values::Normals(shape[0] as u64));
    let scaled = Quantized::of(vec![
        ("a", normals(E4M3, [150, K])),
        ("b", Operand { strides: vec![1, K as isize], ..normals(E4M3, [K, 32]) }),
        ("scale_a", normals(F32, [150, K / 128])),
        ("scale_b", normals(F32, [K / 128, 1])),
    ]);
    let mut packed = Quantized::of(vec![("a", normals(BF16, [9, K])), ("b", normals(BF16, [192, K]))]);
    packed.format = Some(Quantization::INT4);
    for (mut case, choices) in [(scaled, "tile=64x32x128,swap=no"), (packed, "tile=64x16x128,swap=yes")] {
        case.core_limit = Some(5);
        let suite =
            Suite { plan: streamed(suite, &format!("{choices},multicast=1x1,blocks=1"))?, ..suite.clone() };
        case.verify_if_planned(&suite)?.ok_or_else(|| error!(Internal, "no plan for {case}"))?;
    }
    Ok(())
}

fn groups_share_whatever_last_wave_they_make(suite: &Suite) -> Result<()> {
    // With tiles of 16 rows these make 1, 3, 5 and 7 tiles, and none. The last has enough groups for a lane to walk
    // several.
    let many = Vec::from_iter((0..130).map(|group| [0, 3, 20, 70][group / 40]));
    let all_ends = [vec![0, 9, 9], vec![1, 18], vec![33, 33, 50], many, vec![0, 0]];
    for (index, ends) in all_ends.into_iter().enumerate() {
        let is_quantized = index % 2 == 0;
        let (k, n) = (6144, if ends.len() > 3 { 8 } else { 64 });
        let mut b = Operand::dense(BF16, &[ends.len(), n, k], Values::Normals(2));
        if !is_quantized {
            b.shape.swap(1, 2);
            b.strides.swap(1, 2);
        }
        let mut case =
            Quantized::of(vec![("a", Operand::dense(BF16, &[70, k], Values::Normals(1))), ("b", b)]);
        (case.format, case.core_limit, case.ends) =
            (is_quantized.then_some(Quantization::INT4), Some(4), Some(ends));
        let choices = format!("tile=64x16x128,swap=yes,multicast=1x1,blocks=1,defer={}", index < 2);
        let suite = Suite { plan: streamed(suite, &choices)?, ..suite.clone() };
        case.verify_if_planned(&suite)?.ok_or_else(|| error!(Internal, "no plan for {case}"))?;
    }
    Ok(())
}

fn a_batch_invariant_product_shares_its_waves_and_keeps_its_bits(suite: &Suite) -> Result<()> {
    const K: usize = 6144;
    let plan = streamed(suite, "atom=wgmma,tile=64x16x128,swap=yes,blocks=1")?;
    let Some(target) = suite.device.target().filter(|_| plan != Plan::default()) else { return Ok(()) };
    // Tiles and SMs: each stretch has two parts of tiles, some have a whole tile between those, and a whole wave comes
    // first.
    for (tiles, sms) in [(5, 3), (4, 3), (7, 3)].into_iter().take(if suite.is_emulated { 1 } else { 3 }) {
        let a = Tensor::random(&suite.device, BF16, [9, K], 1)?;
        let weight = Tensor::random(&suite.device, BF16, [64 * tiles - 3, K], 2)?;
        let codes = QuantizedWeight::new(&weight, Quantization::INT4)?;
        let product = Matmul::quantized(&a, &codes).batch_invariant(true).out_dtype(F32).core_limit(sms);
        let whole = product.clone().plan("atom=wgmma,swap=yes,streamk=no".parse()?);
        let shared = product.plan(plan.clone());
        ensure!(
            shared.explain(&target)?.contains("help with the last wave"),
            Internal,
            "{tiles} tiles are not shared"
        );
        ensure!(
            shared.run()?.to_bytes()? == whole.run()?.to_bytes()?,
            Internal,
            "sharing {tiles} tiles changed their bits"
        );
    }
    Ok(())
}
