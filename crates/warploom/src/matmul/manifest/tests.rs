//! A launcher that knows only a manifest's JSON, with the simulator as its driver.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde_json::Value;
use warploom_kernel::sim::{self, Memory, Setup};
use warploom_kernel::{Address, Argument, Buffer, Launch, Program, Swizzle, TensorMap, emit};

use crate::device::CPU;
use crate::{
    Activation, DType, Matmul, Quantization, QuantizedWeight, Result, Target, Tensor, TensorView,
    TensorViewMut,
};

fn field<T: DeserializeOwned>(entry: &Value, name: &str) -> T {
    serde_json::from_value(entry[name].clone()).unwrap_or_else(|error| panic!("{name} of {entry}: {error}"))
}

/// The argument that `entry` describes. `names` are those of the bound buffers.
fn argument(entry: &Value, names: &[String]) -> Argument {
    let address = || {
        let index = names.iter().position(|name| entry["buffer"] == **name);
        assert!(index.is_some() || entry["buffer"] == "scratch", "{entry}");
        Address { buffer: index.map_or(Buffer::Scratch, Buffer::Bound), offset: field(entry, "offset") }
    };
    match &*field::<String>(entry, "type") {
        "u32" => Argument::Bits(field::<u32>(entry, "value").into()),
        "i32" => Argument::Bits(field::<i32>(entry, "value").cast_unsigned().into()),
        "i64" => Argument::Bits(field::<i64>(entry, "value").cast_unsigned()),
        "f32" => Argument::Bits(field::<f32>(entry, "value").to_bits().into()),
        "f64" => Argument::Bits(field::<f64>(entry, "value").to_bits()),
        "pointer" => Argument::Address(address()),
        "tensor_map" => Argument::TensorMap(TensorMap {
            base: address(),
            element_bytes: field(entry, "element_bytes"),
            sizes: field(entry, "sizes"),
            strides: field(entry, "strides"),
            box_sizes: field(entry, "box_sizes"),
            swizzle: match field(entry, "swizzle_bytes") {
                0 => Swizzle::None,
                32 => Swizzle::Bytes32,
                64 => Swizzle::Bytes64,
                128 => Swizzle::Bytes128,
                other => panic!("a swizzle of {other} bytes"),
            },
        }),
        other => panic!("an argument of type {other}"),
    }
}

/// The manifest of `product`, whose kernels' files are named by their indices, and the program that it describes. The
/// simulator runs IR, so the kernel that emits a file's code stands in for the file.
fn read_back(product: &Matmul, target: &Target) -> Result<(Value, Program)> {
    let (manifest, original) = (product.manifest(target)?, product.program(target)?);
    let files: Vec<_> = (0..manifest.kernels().len()).map(|index| index.to_string()).collect();
    let json: Value = serde_json::from_str(&manifest.to_json(&files)?).unwrap();
    let names: Vec<_> = field::<Vec<Value>>(&json, "buffers").iter().map(|it| field(it, "name")).collect();
    let launch = |entry: &Value| {
        let code = &manifest.kernels()[field::<String>(entry, "file").parse::<usize>().unwrap()].code;
        let mut kernels = original.launches.iter().map(|launch| &launch.kernel);
        let kernel = kernels.find(|kernel| emit::emit(kernel, &target.0).unwrap() == *code).unwrap();
        assert_eq!(entry["entry"], kernel.name());
        assert_eq!(entry["threads"], kernel.threads());
        assert_eq!(entry["shared_bytes"], kernel.shared_bytes());
        assert!(kernel.is_dependent() || entry["dependent"] == false);
        Launch {
            kernel: kernel.clone(),
            blocks: field(entry, "blocks"),
            cluster: field(entry, "cluster"),
            arguments: field::<Vec<Value>>(entry, "arguments")
                .iter()
                .map(|it| argument(it, &names))
                .collect(),
            constant_buffers: Vec::new(),
            written_once: Vec::new(),
            most_per_sm: None,
            is_dependent: field(entry, "dependent"),
        }
    };
    let launches = field::<Vec<Value>>(&json, "launches").iter().map(launch).collect();
    let program = Program { launches, scratch_bytes: field(&json, "scratch_bytes") };
    Ok((json, program))
}

/// Launches `product` from its manifest on the named `inputs`, and checks its results. Gives the manifest.
fn launch(product: &Matmul, target: &str, inputs: &[(&str, TensorView)]) -> Result<Value> {
    let target = target.parse()?;
    let ((json, program), mut memory) = (read_back(product, &target)?, Memory::default());
    let (mut inputs, mut addresses, mut outputs) =
        (HashMap::<_, _>::from_iter(inputs.to_vec()), vec![], vec![]);
    for buffer in field::<Vec<Value>>(&json, "buffers") {
        let (shape, strides): (Vec<usize>, Vec<isize>) = (field(&buffer, "shape"), field(&buffer, "strides"));
        let (dtype, bytes): (DType, usize) =
            (field::<String>(&buffer, "dtype").parse()?, field(&buffer, "bytes"));
        // It is aligned as much as the manifest asks, and no more.
        let alignment: u64 = field(&buffer, "alignment");
        let address = memory.allocate(alignment + bytes as u64)? + alignment;
        addresses.push(address);
        if buffer["access"] == "write" {
            outputs.push((address, bytes, dtype, shape));
            continue;
        }
        let mut flat = Tensor::zeros(&CPU, dtype, [bytes / dtype.bytes() as usize])?;
        let input = inputs.remove(&*field::<String>(&buffer, "name")).expect("each buffer is an input");
        TensorViewMut::as_strided(flat.view_mut(), &shape, &strides, 0)?.copy_from(input)?;
        memory.write(address, flat.view().as_bytes()?)?;
    }
    assert!(inputs.is_empty(), "the manifest lacks {:?}", inputs.keys());
    sim::run(&program, &target.0, &mut memory, &Setup::new(&addresses, &[]))?.into_result()?;

    let download = |(address, bytes, dtype, shape): (u64, usize, DType, Vec<usize>)| {
        let (mut tensor, mut bytes) = (Tensor::zeros(&CPU, dtype, shape)?, vec![0; bytes]);
        memory.read(address, &mut bytes)?;
        tensor.view_mut().copy_from_bytes(&bytes).map(|()| tensor)
    };
    product.check_all(&outputs.into_iter().map(download).collect::<Result<Vec<_>>>()?)?;
    Ok(json)
}

fn random<const RANK: usize>(dtype: DType, shape: [usize; RANK], seed: u64) -> Tensor {
    Tensor::random(&CPU, dtype, shape, seed).unwrap()
}

/// The field of that `name` of each of a manifest's launches.
fn of_launches<T: DeserializeOwned>(json: &Value, name: &str) -> Vec<T> {
    field::<Vec<Value>>(json, "launches").iter().map(|launch| field(launch, name)).collect()
}

#[test]
fn repacks_tensor_maps_clusters_and_split_k_launch_from_the_json_alone() -> Result<()> {
    let (a, b) = (random(DType::F16, [131, 261], 1), random(DType::F16, [261, 72], 2));
    let run = |plan: &str| {
        launch(&Matmul::new(&a, &b).plan(plan.parse()?), "sm_90a", &[("a", a.view()), ("b", b.view())])
    };
    let json = run("atom=wgmma,loader=tma,split=2,reduce=global")?;
    assert_eq!(
        of_launches::<String>(&json, "entry").len(),
        3,
        "a repack, the product and the end of split-K"
    );
    assert!(json.to_string().contains("tensor_map"));
    assert!(of_launches::<u32>(&run("atom=wgmma,split=2,reduce=cluster")?, "cluster").contains(&2));
    Ok(())
}

#[test]
fn panels_launch_from_the_json_alone_and_share_their_files() -> Result<()> {
    let (a, b) = (random(DType::F32, [600, 130], 1), random(DType::F32, [130, 40], 2));
    let product = Matmul::new(&a, &b).plan("planes=yes".parse()?).scratch_limit(300_000);
    let json = launch(&product, "sm_90a", &[("a", a.view()), ("b", b.view())])?;
    let files = of_launches::<String>(&json, "file");
    assert!(product.emit(&"sm_90a".parse()?)?.len() < files.len(), "{files:?}");
    Ok(())
}

#[test]
fn every_kind_of_buffer_and_scalar_launches_from_the_json_alone() -> Result<()> {
    let (a, b) = (random(DType::F16, [2, 9, 64], 1), random(DType::F16, [48, 64], 2));
    let (bias, add) = (random(DType::F32, [48], 3), random(DType::F16, [9, 48], 4));
    let (x, ends) = (a.view().select(0, 0)?, Tensor::from_slice(&CPU, &[4, 9], [2])?);
    let experts = random(DType::F16, [2, 64, 24], 5);
    let format = Quantization::INT4.group_size(32).zero_points(true);
    let (gate, up) =
        (QuantizedWeight::new(&b, format)?, QuantizedWeight::new(a.view().select(0, 1)?, format)?);
    let other = QuantizedWeight::new(x, format)?;

    for target in ["sm_80", "sm_90a", "gfx942", "vulkan"] {
        let (linear, factors) = (Matmul::new(&a, b.t()), [("a", a.view()), ("b", b.t())]);
        let with = |others: &[_]| [&factors, others].concat();
        let gated = linear.clone().bias(&bias).add(&add).alpha(-0.3).beta(2.5).activation(Activation::Swiglu);
        launch(&gated, target, &with(&[("bias", bias.view()), ("add", add.view())]))?;

        let own = linear.operand("a", &bias).operand("scratch", &add).scalar("s", 0.5).integer("i", -3);
        let own = own.epilogue("acc * s + a + scratch + (row + i), row_max(acc)".parse()?);
        let json = launch(&own, target, &with(&[("a_", bias.view()), ("scratch_", add.view())]))?;
        assert!(json.to_string().contains(r#""scalar":"i""#));

        let grouped = Matmul::new(x, &experts).groups(&ends);
        launch(&grouped, target, &[("a", x), ("b", experts.view()), ("offsets", ends.view())])?;

        let fused = Matmul::quantized(x, &gate).activation(Activation::Swiglu);
        let json = launch(&fused, target, &[("a", x), ("b", gate.view().data())])?;
        assert_eq!(json["buffers"][1]["quantization"], gate.view().description());
        let apart = Matmul::quantized(x, &other).up_quantized(&up).activation(Activation::Swiglu);
        launch(&apart, target, &[("a", x), ("b", other.view().data()), ("up", up.view().data())])?;
    }
    Ok(())
}

#[test]
fn buffers_of_one_alignment_get_the_same_kernels_wherever_their_halves_lie() -> Result<()> {
    let [a, b, bias] = [&[64, 64][..], &[64, 124], &[130]].map(|it| TensorView::placeholder(DType::F16, it));
    let product = Matmul::new(a?, b?).activation(Activation::Swiglu);
    let (bias, target) = (bias?, "sm_80".parse()?);
    let code = |start: usize| -> Result<_> {
        let manifest = product.clone().bias(bias.narrow(0, start..start + 124)?).manifest(&target)?;
        Ok(manifest.kernels().iter().map(|kernel| kernel.code.clone()).collect::<Vec<_>>())
    };
    // From the first start, up's half happens to lie on 128 bytes, and from the second on 8.
    assert!(code(2)? == code(6)?);
    Ok(())
}

#[test]
fn a_scalar_that_json_has_no_number_for_is_a_string() -> Result<()> {
    let a = TensorView::placeholder(DType::F32, [4, 4])?;
    let manifest = Matmul::new(a, a).alpha(f64::NEG_INFINITY).manifest(&"sm_80".parse()?)?;
    assert!(manifest.to_json(&["k.ptx"])?.contains(r#""value": "-inf""#));
    assert!(manifest.to_json(&["k.ptx", "k.1.ptx"]).is_err());
    Ok(())
}
