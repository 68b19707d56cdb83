//! The counters.

use super::*;

/// The conflicts of one warp's store and load of `bytes` bytes a lane, with `pitch` bytes between groups of lanes.
fn conflicts(bytes: u32, pitch: u32, group: u32) -> [u64; 2] {
    let case = Case::new("sm_80", 1, 32, |k| {
        let place = k.shared("tile", 8192, 16) + k.lane() / group * pitch;
        k.store_words(
            Space::Shared,
            place,
            bytes,
            &vec![k.lane(); bytes as usize / 4],
            (k.lane() % group).eq(0),
        );
        k.barrier();
        give(32, k.load_words(Space::Shared, place, bytes, true)[0]);
    });
    let traffic = case.report().into_result().unwrap().traffic;
    let shared: Vec<_> = traffic.iter().filter(|line| line.shared_requests > 0).collect();
    assert_eq!(shared[1].shared_bytes, u64::from(32 * bytes));
    [shared[0].bank_conflicts, shared[1].bank_conflicts]
}

#[test]
fn bank_conflicts_are_the_extra_passes() {
    assert_eq!(conflicts(4, 4, 1), [0, 0]);
    assert_eq!(conflicts(4, 128, 1), [31, 31]);
    assert_eq!(conflicts(4, 132, 1), [0, 0]);
    assert_eq!(conflicts(4, 128, 32), [0, 0]);
    assert_eq!(conflicts(16, 16, 1), [0, 0]);
    assert_eq!(conflicts(16, 128, 1), [28, 28]);
    assert_eq!(conflicts(16, 128, 8), [0, 0]);
    assert_eq!(conflicts(16, 128, 4), [4, 4]);
}

#[test]
fn sectors_are_counted_for_each_request() {
    let case = Case::new("sm_80", 2, 32, |k| {
        let value = k.load(Space::ReadOnly, DType::U32, word(0, k.lane() * 8), true);
        give(32, value);
    });
    let traffic = case.report().traffic;
    let lines: Vec<_> =
        traffic.iter().map(|line| (line.global_requests, line.sectors, line.global_bytes)).collect();
    assert_eq!(lines, [(2, 64, 256), (2, 8, 256)]);
}

#[test]
fn lanes_at_the_same_offset_of_different_buffers_touch_different_sectors() {
    let case = Case::new("sm_80", 1, 32, |k| {
        let buffer = k.lane().lt(16).select(k.pointer(Buffer::Bound(0)), k.pointer(Buffer::Bound(1)));
        k.store(Space::Global, DType::U32, buffer + (k.lane() % 16 * 4).to(Type::I64), k.lane(), true);
    });
    assert_eq!(case.report().traffic[0].sectors, 4);
}
