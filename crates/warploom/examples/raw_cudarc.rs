//! A linear layer on buffers and a stream that `cudarc` owns. Only raw pointers cross over, so this works with
//! any version of `cudarc`, or with any other library.
//!
//!     cargo run --release --example raw_cudarc

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use warploom::DType::F32;
use warploom::{Activation, Device, Matmul, TensorView, TensorViewMut};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open("cuda:0")?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let x = stream.clone_htod(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let weight = stream.clone_htod(&[1.0_f32, 0.0, 1.0, 2.0, 0.0, -1.0])?;
    let mut y = stream.alloc_zeros::<f32>(4)?;
    {
        // `cudarc` orders other streams after these guards, so they last until the product is queued.
        let (x, _x_guard) = x.device_ptr(&stream);
        let (weight, _weight_guard) = weight.device_ptr(&stream);
        let (y, _y_guard) = y.device_ptr_mut(&stream);
        // SAFETY: the stream and the buffers outlive the product, and each view covers its buffer exactly.
        unsafe {
            let device = device.with_stream(stream.cu_stream().cast());
            let x = TensorView::from_raw_parts(&device, x as _, F32, &[2, 3], &[3, 1])?;
            let weight = TensorView::from_raw_parts(&device, weight as _, F32, &[2, 3], &[3, 1])?;
            let y = TensorViewMut::from_raw_parts(&device, y as _, F32, &[2, 2], &[2, 1])?;
            Matmul::new(x, weight.t()).activation(Activation::Relu).run_into(y)?;
        }
    }
    let y = stream.clone_dtoh(&y)?;
    println!("{y:?}");
    assert_eq!(y, [4.0, 0.0, 10.0, 2.0]);
    Ok(())
}
