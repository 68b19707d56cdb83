//! Views of views, and copies between them, against a model that lists each element's place.

use warploom::DType::{F64, I32, U8};
use warploom::ErrorKind::{Invalid, Unsupported};
use warploom::{DType, Device, Matmul, Result, Tensor, TensorView, TensorViewMut};

use crate::refuses;

/// A seeded source of numbers below a bound.
fn dice(mut state: u64) -> impl FnMut(usize) -> usize {
    move |bound| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    }
}

/// The offset of each element, in row-major order.
fn offsets(shape: &[usize], strides: &[isize]) -> Vec<isize> {
    shape.iter().zip(strides).fold(vec![0], |outer, (&size, &stride)| {
        outer.iter().flat_map(|first| (0..size as isize).map(move |index| first + index * stride)).collect()
    })
}

fn shuffled(count: usize, roll: &mut impl FnMut(usize) -> usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    (1..count).for_each(|last| order.swap(last, roll(last + 1)));
    order
}

#[test]
fn heads_are_split_from_a_fused_projection_and_shared_without_a_copy() -> Result<()> {
    let stored: Vec<i32> = (0..24).collect();
    let fused = TensorView::from_slice(&stored, [2, 12])?;
    let heads = fused.narrow(1, 4..10)?.reshape([2, 3, 2])?.permute([1, 0, 2])?;
    assert_eq!((heads.shape(), heads.strides()), (&[3, 2, 2][..], &[2, 12, 1][..]));
    assert_eq!(heads.select(0, 2)?.to_vec::<i32>()?, [8, 9, 20, 21]);
    let key = fused.select(0, 0)?.narrow(0, 0..2)?.unsqueeze(1)?.unsqueeze(0)?;
    assert_eq!(Matmul::new(heads, key).run()?.to_vec::<i32>()?, [5, 17, 7, 19, 9, 21]);

    refuses(heads.reshape([6, 2]), Invalid, "not contiguous where [6, 2] needs it");
    refuses(heads.permute([0, 0, 1]), Invalid, "each axis");
    refuses(heads.permute([0, 1]), Invalid, "each axis");
    refuses(heads.select(0, 3), Invalid, "no index 3");
    refuses(heads.select(3, 0), Invalid, "axis 3");
    refuses(heads.select(0, usize::MAX), Invalid, "no index");
    refuses(heads.unsqueeze(4), Invalid, "0 to 3, not 4");
    refuses(fused.reshape([1, 1, 1, 1, 1, 1, 2, 12])?.unsqueeze(8), Unsupported, "at most 8");
    Ok(())
}

#[test]
fn a_reshape_keeps_the_order_and_is_refused_only_where_no_strides_would_do() -> Result<()> {
    let (stored, mut roll, mut outcomes) = ((0..4096).collect::<Vec<i32>>(), dice(1), [0; 2]);
    for _ in 0..4000 {
        let shape: Vec<_> = (0..roll(5)).map(|_| [1, 2, 3, 4, 6][roll(5)]).collect();
        let mut strides = vec![0; shape.len()];
        (0..shape.len()).rev().fold([1, -1, 2][roll(3)], |next, axis| {
            strides[axis] = if roll(4) == 0 { roll(9) as isize - 3 } else { next };
            strides[axis] * shape[axis] as isize
        });
        let Ok(view) = TensorView::from_slice(&stored, [4096])?.as_strided(&shape, &strides, 2048) else {
            continue;
        };
        let (places, mut new) = (offsets(&shape, &strides), vec![1; 1 + roll(5)]);
        for prime in [2, 3] {
            while places.len().is_multiple_of(prime * new.iter().product::<usize>()) {
                let axis = roll(new.len());
                new[axis] *= prime;
            }
        }
        // If any strides will do, they are the distances of the first element from its neighbours.
        let step = |axis: usize| places.get(new[axis + 1..].iter().product::<usize>()).copied().unwrap_or(0);
        let is_possible = offsets(&new, &(0..new.len()).map(step).collect::<Vec<_>>()) == places;
        let reshaped = view.reshape(&new).and_then(|it| it.to_vec::<i32>());
        assert_eq!(reshaped.ok(), is_possible.then_some(view.to_vec()?), "{view:?} to {new:?}");
        outcomes[usize::from(is_possible)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 400), "{outcomes:?}");
    Ok(())
}

/// A way to lay `shape` into a vector: its length, the strides and the first element.
fn scattered(shape: &[usize], roll: &mut impl FnMut(usize) -> usize) -> (usize, Vec<isize>, usize) {
    let (mut strides, mut first, mut reach) = (vec![0; shape.len()], [0, 0, 1, 16][roll(4)], 1);
    let margin = first;
    let order = if roll(2) == 0 { (0..shape.len()).rev().collect() } else { shuffled(shape.len(), roll) };
    for axis in order {
        let is_reversed = roll(6) == 0;
        strides[axis] = if is_reversed { -(reach as isize) } else { reach as isize };
        first += usize::from(is_reversed) * reach * shape[axis].saturating_sub(1);
        reach *= shape[axis].max(1) + [0, 0, 1, 4][roll(4)];
    }
    (margin + reach, strides, first)
}

fn copies_reach_just_the_target_s_elements(from: &Device, to: &Device) -> Result<()> {
    let mut roll = dice(2);
    for _ in 0..80 {
        let dtype = [U8, DType::F16, I32, F64][roll(4)];
        let shape: Vec<_> = (0..roll(5)).map(|_| [0, 1, 2, 3, 3, 4, 4, 5, 8, 8][roll(10)]).collect();
        let [(source_length, mut source_strides, source_first), (length, strides, first)] =
            [(); 2].map(|()| scattered(&shape, &mut roll));
        source_strides.iter_mut().for_each(|stride| *stride *= isize::from(roll(8) > 0));
        let size = dtype.bytes() as usize;
        let [given, mut want] =
            [source_length, length].map(|it| (0..it * size).map(|_| roll(256) as u8).collect::<Vec<_>>());
        let source = Tensor::from_bytes(from, &given, dtype, [source_length])?;
        let mut target = Tensor::from_bytes(to, &want, dtype, [length])?;

        let view = source.view().as_strided(&shape, &source_strides, source_first)?;
        target.view_mut().as_strided(&shape, &strides, first)?.copy_from(view)?;
        for (to, from) in offsets(&shape, &strides).into_iter().zip(offsets(&shape, &source_strides)) {
            let [to, from] = [first.strict_add_signed(to), source_first.strict_add_signed(from)];
            want[to * size..][..size].copy_from_slice(&given[from * size..][..size]);
        }
        assert!(target.to_bytes()? == want, "{view:?} to {strides:?} on {to}");
        assert!(view.to_device(from)?.to_bytes()? == view.to_bytes()?, "{view:?}");
    }
    Ok(())
}

#[test]
fn a_copy_takes_any_strides_on_and_between_devices() -> Result<()> {
    let cpu = Device::cpu();
    let [nvidia, amd, vulkan] =
        ["sim:sm_90a", "sim:gfx942", "sim:vulkan"].map(|name| Device::open(name).unwrap());
    let pairs = [&cpu, &nvidia, &amd, &vulkan].map(|it| (it, it));
    let mut pairs = pairs.into_iter().chain([(&cpu, &amd), (&amd, &cpu), (&amd, &nvidia)]);
    pairs.try_for_each(|(from, to)| copies_reach_just_the_target_s_elements(from, to))
}

#[test]
#[ignore = "needs a GPU, named by WARPLOOM_TEST_DEVICE"]
fn a_real_device_copies_between_any_strides() -> Result<()> {
    let device = Device::open(&std::env::var("WARPLOOM_TEST_DEVICE").unwrap_or("cuda".into()))?;
    copies_reach_just_the_target_s_elements(&device, &device)?;
    // This has more elements than a grid has threads.
    let large = Tensor::random(&device, U8, [3001, 3003], 1)?;
    assert!(large.t().to_device(&device)?.to_bytes()? == large.t().to_bytes()?);
    Ok(())
}

#[test]
fn a_copy_refuses_another_shape_or_type_and_elements_that_coincide() -> Result<()> {
    let (mut stored, pair) = ([1, 2, 3, 4], TensorView::from_slice(&[7, 8], [2])?);
    let mut whole = TensorViewMut::from_slice(&mut stored, [4])?;
    refuses(whole.copy_from(pair), Invalid, "the source is i32 [2], but the target is i32 [4]");
    refuses(whole.copy_from(TensorView::from_slice(&[0.0_f32; 4], [4])?), Invalid, "the source is f32");
    refuses(whole.view_mut().as_strided([2], [0], 0)?.copy_from(pair), Invalid, "may be one");
    refuses(whole.copy_from(TensorView::placeholder(I32, [4])?), Invalid, "placeholder");
    // SAFETY: the view is of `stored`, and is only ever refused.
    let alias = unsafe {
        TensorView::from_raw_parts(pair.device().unwrap(), whole.view().as_ptr(), I32, &[2], &[1])?
    };
    refuses(whole.view_mut().narrow(0, 1..3)?.copy_from(alias), Invalid, "overlap");
    assert_eq!(stored, [1, 2, 3, 4]);
    Ok(())
}

#[test]
fn only_contiguous_elements_on_the_host_are_a_mutable_slice() -> Result<()> {
    let mut tensor = Tensor::zeros(&Device::cpu(), I32, [2, 2])?;
    tensor.as_mut_slice::<i32>()?[0] = 5;
    tensor.view_mut().select(0, 1)?.into_slice::<i32>()?.fill(7);
    assert_eq!(tensor.to_vec::<i32>()?, [5, 0, 7, 7]);
    refuses(tensor.view_mut().select(1, 1)?.into_slice::<i32>(), Invalid, "not contiguous");
    refuses(tensor.as_mut_slice::<f32>(), Invalid, "holds i32");
    refuses(tensor.to_device(&Device::open("sim:sm_80")?)?.as_mut_slice::<i32>(), Invalid, "sim:sm_80");
    Ok(())
}
