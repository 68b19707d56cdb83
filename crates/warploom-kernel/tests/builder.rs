//! What the builder and the verifier refuse.

use warploom_core::DType;
use warploom_kernel::{
    Buffer, Builder, Descriptor, Family, Major, MmaOperand, Role, SharedLayout, Space, Swizzle, Target, Type,
};

fn refusal(target: &str, build: impl FnOnce(&Builder)) -> String {
    let k = Builder::new("test", &Target::named(target).unwrap(), 128);
    build(&k);
    k.finish(1).unwrap_err().to_string()
}

#[test]
fn a_type_mistake_names_the_line_that_made_it() {
    let message = refusal("sm_80", |k| _ = k.thread() + k.constant(Type::F32, 1));
    assert!(message.contains(&format!("builder.rs:{}", line!() - 1)), "{message}");
    assert!(message.contains("expected u32, found f32"), "{message}");
}

#[test]
fn a_value_cannot_leave_its_branch() {
    let message = refusal("sm_80", |k| {
        let mut inside = k.thread();
        k.when(k.thread().lt(5), || inside = k.block());
        k.store(Space::Global, DType::U32, k.pointer(Buffer::Bound(0)), inside, true);
    });
    assert!(message.contains("outside the branch"), "{message}");
}

#[test]
fn what_the_target_lacks_is_refused() {
    assert!(refusal("sm_75", Builder::commit_copies).contains("sm_75 lacks AsyncCopies"));
    assert!(refusal("sm_75", |k| _ = k.shared("tile", 1 << 17, 16)).contains("131072 bytes"));
}

#[test]
fn a_sum_cannot_be_read_while_its_multiply_may_be_in_flight() {
    let message = refusal("sm_90a", |k| {
        let atom = k.target().atoms.iter().find(|atom| atom.family == Family::Wgmma).unwrap();
        let (sum, layout) =
            (k.fragment(atom, Role::Accumulator), SharedLayout::swizzled(64, 128, Swizzle::Bytes128));
        let tile = MmaOperand::Shared(Descriptor::new(
            k.shared("tile", layout.bytes(), 1024),
            &layout,
            Major::Inner,
        ));
        k.for_range(0, k.argument(4), |_| {
            sum.accumulate(tile, tile);
            k.commit_multiplies();
            k.wait_multiplies(1);
        });
        k.store(Space::Global, DType::F32, k.pointer(Buffer::Bound(0)), sum.get(0), true);
    });
    assert!(message.contains("in flight"), "{message}");
}

#[test]
fn arguments_are_no_part_of_the_kernel_and_dead_code_is_dropped() {
    let build = |number| {
        let k = Builder::new("test", &Target::named("sm_80").unwrap(), 32);
        let _unused = k.thread() * 77;
        k.store(Space::Global, DType::U32, k.pointer(Buffer::Bound(0)) + 64, k.argument(number), true);
        k.finish(1).unwrap().kernel
    };
    assert_eq!(build(1).fingerprint(), build(2).fingerprint());
    let text = build(1).to_string();
    assert!(text.contains("+64]") && !text.contains("77"), "{text}");
}
