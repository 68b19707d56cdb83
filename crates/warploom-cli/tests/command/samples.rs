//! Files that NumPy, SciPy, `ml_dtypes` and safetensors wrote. Most hold `[[1, 2, 3], [4, 5, 6]]`.

use warploom::DType::{BF16, F16, F32, F64, I64};
use warploom::files::{ArrayFile, load_quantized};
use warploom::{Device, Matmul, Tensor};

use crate::Folder;

fn samples() -> Folder {
    let folder = Folder::new();
    let samples =
        std::env::var_os("WARPLOOM_SAMPLE_FILES").expect("WARPLOOM_SAMPLE_FILES names their folder");
    for entry in std::fs::read_dir(samples).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path(entry.file_name())).unwrap();
    }
    folder
}

#[test]
#[ignore = "needs the sample files"]
fn each_sample_is_read_in_its_own_type() {
    let folder = samples();
    let cases = [
        ("c_f32.npy", F32),
        ("default_f64.npy", F64),
        ("default_i64.npy", I64),
        ("f16.npy", F16),
        ("be_f32.npy", F32),
        ("v2.npy", F32),
        ("v3.npy", F32),
        ("fortran.npy", F32),
        ("bfloat16.npy", BF16),
        ("bf16_resaved.npy", BF16),
        ("float8_e5m2.npy", BF16),
        ("plain.npz:b", F32),
        ("plain.npz:arr_0", F32),
        ("deflate.npz:b", F32),
        ("deflate.npz:arr_0", F32),
        ("f32.safetensors", F32),
        ("bf16.safetensors:w", BF16),
        ("fp8.safetensors:w", BF16),
    ];
    for (file, dtype) in cases {
        let gram = (dtype, vec![2, 2], vec![14.0, 32.0, 32.0, 77.0]);
        assert_eq!(folder.product(&format!("{file} {file} --transpose-b")), gram, "{file}");
        assert_eq!(folder.product(&format!("{file} b.npy")).2, [7.0, 1.0, 16.0, 1.0], "{file}");
    }
}

#[test]
#[ignore = "needs the sample files"]
fn untyped_samples_are_read_with_a_note_or_a_type() {
    let folder = samples();
    for file in ["bfloat16.npy", "bf16_resaved.npy"] {
        assert!(folder.succeeds(&format!("matmul {file} b.npy")).1.contains("read as bf16"));
        assert_eq!(folder.product(&format!("{file} b.npy --dtype f16")).2, [7.0, 1.0, 16.0, 1.0]);
    }
    assert_eq!(folder.product("float8_e4m3fn.npy b.npy --dtype e4m3").2, [7.0, 1.0, 16.0, 1.0]);
    folder.fails("matmul float8_e4m3fn.npy b.npy", 1, &["--dtype e4m3"]);
    folder.fails("matmul float8_e4m3fn.npy b.npy --dtype f32", 1, &["--dtype e4m3"]);
}

#[test]
#[ignore = "needs the sample files"]
fn vectors_and_empty_samples_multiply_as_in_numpy() {
    let folder = samples();
    assert_eq!(folder.product("d1.npy d1.npy"), (F32, vec![], vec![14.0]));
    assert_eq!(folder.product("c_f32.npy d1.npy"), (F32, vec![2], vec![14.0, 32.0]));
    assert_eq!(folder.product("empty.npy empty.npy --transpose-b"), (F32, vec![2, 2], vec![0.0; 4]));
    assert_eq!(folder.product("b.npy empty.npy"), (F32, vec![3, 0], vec![]));
}

#[test]
#[ignore = "needs the sample files"]
fn each_unusable_sample_names_the_cause() {
    let folder = samples();
    let cases: [(&str, &[&str]); 9] = [
        ("d0.npy", &["no axes"]),
        ("object.npy", &["pickled"]),
        ("plain.npz", &["arr_0, b"]),
        ("deflate.npz", &["arr_0, b"]),
        ("sparse.npz", &["data, format, indices, indptr, shape"]),
        ("truncated.npy", &["cut short"]),
        ("truncated.safetensors", &["cut short"]),
        ("lfs.safetensors", &["Git LFS pointer"]),
        ("savetxt.csv", &[".npy", ".npz", ".safetensors"]),
    ];
    for (file, causes) in cases {
        folder.fails(&format!("matmul {file} b.npy"), 1, causes);
    }
    folder.write("cut.npz", &folder.read("deflate.npz")[..200]);
    folder.fails("matmul cut.npz:b b.npy", 1, &["cut short"]);
}

#[test]
#[ignore = "needs the sample layers"]
fn each_sample_layer_is_its_own_package_s_bit_for_bit_and_multiplies_right() -> warploom::Result<()> {
    let samples =
        std::env::var_os("WARPLOOM_SAMPLE_LAYERS").expect("WARPLOOM_SAMPLE_LAYERS names their folder");
    let folders = std::fs::read_dir(samples).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = folders.filter(|path| path.is_dir()).collect();
    assert!(folders.len() >= 7, "{folders:?}");
    for folder in folders {
        let layer = load_quantized(&folder, "model.layers.0.mlp.up_proj")?;
        let (expected, plain) =
            (ArrayFile::read(folder.join("expected.safetensors"))?.array(None)?, layer.dequantize()?);
        assert_eq!(layer.shape(), expected.view()?.shape());
        assert!(plain.to_dtype(F32)?.to_bytes()? == expected.view()?.to_bytes()?, "{}", folder.display());
        for (device, rows) in ["cpu", "sim:sm_90a", "sim:sm_80", "sim:vulkan", "sim:gfx942"]
            .into_iter()
            .flat_map(|device| [(device, 1), (device, 20)])
        {
            let (device, x) =
                (Device::open(device)?, Tensor::random(&Device::cpu(), layer.dtype(), [rows, 256], 0)?);
            let y = Matmul::quantized(&x.to_device(&device)?, &layer.to_device(&device)?).run()?;
            Matmul::new(&x, plain.t()).check(&y.to_device(&Device::cpu())?)?;
        }
    }
    Ok(())
}
