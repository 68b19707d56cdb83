//! Types, targets, devices, activations and plans, as people type them and as they mistype them.

use warploom::{Activation, DType, Device, Matmul, Plan, Quantization, Target, TensorView};
use warploom_core::fuzz;

use crate::Folder;

#[test]
fn other_spellings_give_the_same_kernel() {
    let folder = Folder::new();
    let emit = |arguments: &str| folder.succeeds(&format!("emit {arguments}")).0;
    let want = emit("8x1024x64 --target sm_90a --dtype bf16 --activation gelu-tanh");
    for arguments in [
        "(8,1024,64) --target H100 --dtype torch.bfloat16 --activation gelu_pytorch_tanh --plan default",
        "8X1,024X64 --device SIM:sm90 --dtype BF16 --activation GELU_new",
    ] {
        assert!(emit(arguments) == want, "{arguments}");
    }
    assert_eq!(Device::open("sim:h100"), Device::open("sim:sm_90a"));
}

#[test]
fn a_damaged_name_is_refused_in_one_line_or_reads_back_as_itself() {
    let samples = ["torch.float8_e4m3fn", "sm_90a", "gfx942", "RTX 4090", "sim:sm_80", "gelu-tanh", "mxfp4"];
    for text in fuzz::damaged_text(&samples, "a : _ sm gfx sim bf int silu", 3000) {
        macro_rules! reads_back {
            ($($type:ty),*) => {$(
                let parsed = text.parse::<$type>().map(|value| value.to_string());
                if fuzz::is_taken(&parsed, &text) {
                    assert_eq!(parsed.clone().and_then(|name| Ok(name.parse::<$type>()?.to_string())), parsed);
                }
            )*};
        }
        reads_back!(DType, Target, Device, Activation);
        fuzz::is_taken(&text.parse::<Quantization>(), &text);
    }
}

#[test]
fn a_damaged_plan_is_refused_in_one_line_or_gives_a_kernel() {
    let samples = [
        "atom=mma,tile=64x64x32,stages=3",
        "atom=fma,threads=block,lanes=8,kstep=2",
        "warps=2x2x1,vector=4+8,loaders=1,loader=sync",
        "split=2,reduce=cluster,swap=yes,blocks=1",
        "tile=128x128x64,multicast=2x1,warm=2,store=tma",
        "shape=16x16x16,stage=padded,repack=a,persistent=yes",
    ];
    let words =
        "= x + ; yes no tile warps stages split pingpong defer wgmma coopmat mfma async tma shifted single";
    let targets =
        ["sm_90a", "sm_80", "vulkan", "gfx942", "gfx1100"].map(|name| name.parse::<Target>().unwrap());
    let [a, b] = [[200, 328], [328, 136]].map(|shape| TensorView::placeholder(DType::F16, shape).unwrap());
    let is_emitted = |(text, target): &(String, &Target)| {
        let plan = text.parse::<Plan>();
        plan.iter().for_each(|plan| assert_eq!(plan.to_string().parse().as_ref(), Ok(plan)));
        fuzz::is_taken(&plan.and_then(|plan| Matmul::new(a, b).plan(plan).emit(target)), text)
    };
    assert!(
        fuzz::damaged_text(&samples, words, 200).zip(targets.iter().cycle()).filter(is_emitted).count() > 0
    );
}
