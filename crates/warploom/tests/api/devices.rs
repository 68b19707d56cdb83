use warploom::ErrorKind::{Device as Absent, Invalid};
use warploom::{Device, Matmul, Prepared, Tensor, TensorView, TensorViewMut};

use crate::refuses;

#[test]
fn names_parse_in_any_case_and_every_listed_device_opens() {
    assert!(Device::open(" CPU ").unwrap().is_cpu());
    for info in Device::list() {
        assert_eq!(Device::open(&info.name).unwrap().info().name, info.name);
    }
}

#[test]
fn a_device_asked_for_by_name_is_never_replaced() {
    for name in ["cuda:99", "vulkan:99", "hip:99"] {
        assert_eq!(Device::open(name).unwrap_err().kind(), Absent, "{name}");
    }
    for name in ["", "gpu", "cuda:", "cuda:-1", "cuda:first", "cpu:0", "sim"] {
        refuses(Device::open(name), Invalid, "cuda[:N]");
    }
}

#[test]
fn the_best_device_is_no_software_driver() {
    assert!(!Device::best().unwrap().info().is_software);
}

/// This holds if it compiles.
const _: () = {
    const fn may_be_shared<T: Send + Sync>() {}
    may_be_shared::<(Device, Tensor, TensorView, TensorViewMut, Matmul, Prepared)>();
};
