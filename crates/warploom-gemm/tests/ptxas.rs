//! The default kernels of every NVIDIA target, through NVIDIA's assembler.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;

use warploom_core::DType::{BF16, E4M3, F16, F32, F64, I8, I32, TF32, U8};
use warploom_core::{
    Activation, Binary, BlockScales, Code, DType, Format, Groups, Matrix, Node, Packing, Part, Problem,
};
use warploom_gemm::{PartialPlan, build, plan};
use warploom_kernel::{Target, emit};

const CUBE: [u64; 3] = [4096; 3];

/// A linear layer, or one for each of the `experts`.
fn linear(dtype: DType, experts: &[u64], [m, n, k]: [u64; 3]) -> Problem {
    let mut problem = Problem::dense(dtype, experts, [m, n, k]);
    *problem.b.data_mut() = Matrix::dense(dtype, experts, [n, k]);
    problem.b.constant = true;
    if !experts.is_empty() {
        problem.a.rows.groups = Some(Groups { ends: Matrix::dense(I32, experts, [1, 1]) });
        (problem.a.data_mut().batch_strides, problem.output.batch_strides) = (vec![0], vec![0]);
    }
    problem
}

fn with_bias_and_gelu(mut problem: Problem) -> Problem {
    problem.operands.push(Matrix { strides: [0, 1], ..problem.output.clone() });
    let (sum, bias) = (problem.epilogue.result(), problem.epilogue.push(Node::Operand(0)));
    let biased = problem.epilogue.push(Node::Binary(Binary::Add, sum, bias));
    problem.epilogue.push(Node::Activate(Activation::GeluTanh, biased));
    problem
}

fn with_swiglu(mut problem: Problem) -> Problem {
    problem.b = problem.b.clone().gated(problem.b.parts[0].clone());
    let gate = problem.epilogue.push(Node::Activate(Activation::Silu, problem.epilogue.result()));
    let up = problem.epilogue.push(Node::Up);
    problem.epilogue.push(Node::Binary(Binary::Multiply, gate, up));
    problem
}

fn packed(mut problem: Problem, code: Code, group: u64, has_zeros: bool) -> Problem {
    let Problem { n, k, ref batch, .. } = problem;
    let scale_type = if code.is_rounded() { problem.compute } else { F16 };
    problem.b.parts[0] = Part::with_sidecars(Matrix::dense(U8, batch, [n, code.row_bytes(k)]), |sidecar| {
        let dtype = code.sidecar_type(sidecar, scale_type, has_zeros)?;
        Some(Matrix::dense(dtype, batch, [k / code.depth(sidecar, group), n]).transposed())
    });
    problem.b.format = Format::Codes(Packing { code, group, bounded: true });
    problem
}

fn block_scaled(size @ [m, n, k]: [u64; 3]) -> Problem {
    let mut problem = linear(E4M3, &[], size);
    problem.a.parts[0].scales = Some(Matrix::dense(F32, &[], [k / 128, m]).transposed());
    problem.b.parts[0].scales = Some(Matrix::dense(F32, &[], [n / 128, k / 128]));
    [problem.a.format, problem.b.format] = [1, 128].map(|span| Format::BlockScaled(BlockScales { span }));
    problem
}

fn with_fp8_activations(mut problem: Problem) -> Problem {
    problem.options.activations = Some(E4M3);
    problem
}

#[test]
fn activations_are_rounded_where_that_measured_faster() {
    let (faster, slower) = (
        [[4096; 3], [4096, 28672, 4096], [4096, 4096, 14336], [256, 28672, 4096]],
        [[16, 4096, 14336], [256, 4096, 4096], [512, 4096, 4096]],
    );
    for size in faster.into_iter().chain(slower) {
        let problem = with_fp8_activations(packed(linear(BF16, &[], size), Code::Int4, 128, false));
        let plan =
            plan(&problem, &Target::named("sm_90a").unwrap(), &PartialPlan::default()).unwrap().to_string();
        assert_eq!(plan.contains("x32,kstep=128"), faster.contains(&size), "{size:?}: {plan}");
    }
}

fn problems(target: &Target) -> Vec<Problem> {
    let half = |size| linear(BF16, &[], size);
    let sizes =
        [[1, 4096, 4096], [64, 28672, 4096], [512, 4096, 4096], [256, 256, 65536], [4095, 4097, 4099]];
    let mut all = Vec::from(sizes.map(half));
    all.extend([BF16, F16, F32, TF32, F64, I8, E4M3].map(|dtype| linear(dtype, &[], CUBE)));
    all.extend([Problem::dense(BF16, &[], CUBE), Problem::dense(BF16, &[256], [128, 128, 64])]);
    all.push(Problem::dense(F32, &[100_000], [3; 3]));
    all.extend([with_bias_and_gelu(half([4096, 3072, 768])), with_swiglu(half(CUBE))]);
    if target.name == "sm_90a" {
        // In planes: with an epilogue, and with odd pitches across K.
        all.push(with_bias_and_gelu(linear(F32, &[], [4096, 3072, 768])));
        all.push(Problem::dense(F32, &[], [1001; 3]));
        // Widened, from narrow copies; a vector; and tf32 that lanes transpose.
        all.extend([[1499, 2775, 91], [27, 5747, 9001]].map(|size| Problem::dense(F32, &[], size)));
        all.extend([linear(F32, &[], [1, 901, 3615]), Problem::dense(TF32, &[], CUBE)]);
        // In serial slices, and in a relay.
        let relayed = packed(half([112, 17024, 7424]), Code::E2M1, 32, false);
        for mut problem in [half([8192, 640, 7168]), packed(half(CUBE), Code::Int4, 128, false), relayed] {
            problem.options.batch_invariant = true;
            all.push(problem);
        }
        all.extend(
            [false, true]
                .map(|has_zeros| with_fp8_activations(packed(half(CUBE), Code::Int4, 128, has_zeros))),
        );
    }
    all.extend([CUBE, [64, 7168, 16384]].map(block_scaled));
    all.extend([(8, 8192), (128, 512)].map(|(experts, m)| linear(BF16, &[experts], [m, 4096, 2048])));
    all.extend([1, 64, 4096].map(|m| packed(half([m, 28672, 4096]), Code::Int4, 128, false)));
    all.push(with_swiglu(packed(half([16, 14336, 4096]), Code::Int4, 128, false)));
    all.push(packed(linear(F16, &[], [16, 4096, 4096]), Code::Int8, 64, true));
    all.push(packed(linear(BF16, &[32], [256, 2880, 2880]), Code::E2M1, 32, false));
    all.extend(
        [(16, Code::Q4K), (4096, Code::Q6K)].map(|(m, code)| packed(half([m, 4096, 4096]), code, 256, false)),
    );
    all
}

/// What ptxas has to say of a kernel, spills included.
fn remarks(ptx: &[u8], target: &Target) -> String {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let [source, binary] =
        ["ptx", "cubin"].map(|extension| folder.join(&target.name).with_extension(extension));
    std::fs::write(&source, ptx).unwrap();
    let mut ptxas = Command::new("ptxas");
    ptxas.args(["--warn-on-spills", "--warn-on-local-memory-usage", "--gpu-name", &target.name]);
    let ran = ptxas.arg(source).arg("--output-file").arg(binary).output().expect("ptxas is on the PATH");
    let remarks = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    if ran.status.success() { remarks } else { format!("{}: {remarks}", ran.status) }
}

#[test]
#[ignore = "needs ptxas on the PATH"]
fn no_default_kernel_spills_or_draws_a_remark() {
    let faults_of = |name| {
        let (target, mut seen, mut faults) = (Target::named(name).unwrap(), HashSet::new(), String::new());
        for problem @ Problem { m, n, k, compute, .. } in &problems(&target) {
            let plan = plan(problem, &target, &PartialPlan::default()).unwrap();
            let launches = build(problem, &target, &plan).unwrap().launches;
            for launch in launches.iter().filter(|launch| seen.insert(launch.kernel.fingerprint())) {
                let remarks = remarks(&emit::emit(&launch.kernel, &target).unwrap(), &target);
                if !remarks.is_empty() {
                    faults += &format!("{name}, {m}x{n}x{k} {compute}, {plan}:\n{remarks}");
                }
            }
        }
        faults
    };
    // An older ptxas knows only some of the targets.
    let targets = std::env::var("WARPLOOM_TEST_TARGETS").unwrap_or("sm_".into());
    let faults: String = std::thread::scope(|scope| {
        let names = Target::names().filter(|name| name.starts_with(&targets));
        let threads: Vec<_> = names.map(|name| scope.spawn(move || faults_of(name))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "\n{faults}");
}
