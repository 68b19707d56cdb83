//! The sort of a mixture's choices of experts.

use warploom::DType::{BF16, F32, F64, I32, I64};
use warploom::{Device, Result, Routes, Tensor};

use crate::Suite;
use crate::case::compare;
use crate::operand::{Operand, Values};

super::rows![choices_are_sorted_stably_and_those_of_no_expert_come_last];

/// The cases have no choice, one, an odd number, and more than a block reads at once. The third expert gets none.
fn choices_are_sorted_stably_and_those_of_no_expert_come_last(suite: &Suite) -> Result<()> {
    let cases = [(0, 2, 3, I64, F32), (1, 1, 1, I32, F64), (7, 3, 11, I32, BF16), (530, 4, 5, I64, BF16)];
    cases.into_iter().try_for_each(
        |(tokens, picks, groups, index_type, share_type): (usize, usize, usize, _, _)| {
            let (count, device) = (tokens * picks, &suite.device);
            let choice = |slot: usize| match (slot * slot / 3 + slot) % (groups + 2) {
                2 => -1,
                group => group as i64,
            };
            let group = |slot: usize| choice(slot).cast_unsigned().min(groups as u64);
            let mut order = Vec::from_iter(0..count);
            order.sort_by_key(|&slot| group(slot));

            let input = |value: &dyn Fn(usize) -> i64, dtype| {
                let values = Vec::from_iter((0..count).map(value));
                Tensor::from_slice(&Device::cpu(), &values, [tokens, picks])?
                    .to_dtype(dtype)?
                    .to_device(device)
            };
            let (choices, shares) =
                (input(&choice, index_type)?, input(&|slot| slot as i64 % 251, share_type)?);
            let results = [(I32, groups), (I32, count), (I32, count), (share_type, count)]
                .map(|(dtype, size)| Operand::dense(dtype, &[size], Values::Poison));
            let buffer = |index: usize| results[index].buffer()?.to_device(device);
            let mut buffers = [buffer(0)?, buffer(1)?, buffer(2)?, buffer(3)?];
            let [ends, rows, slots, sorted] = &mut buffers;
            let routes = Routes {
                ends: results[0].view_mut(ends)?,
                rows: results[1].view_mut(rows)?,
                slots: results[2].view_mut(slots)?,
                shares: results[3].view_mut(sorted)?,
            };
            warploom::route(&choices, &shares, routes)?;

            let end = |expert: usize| order.partition_point(|&slot| group(slot) <= expert as u64);
            let wanted: [&dyn Fn(usize) -> usize; 4] =
                [&end, &|row| order[row] / picks, &|row| order[row], &|row| order[row] % 251];
            results.iter().zip(buffers).zip(wanted).try_for_each(|((result, buffer), want)| {
                compare(result.view(&buffer)?, |index| want(index) as f64)?;
                result.check_surroundings(buffer.to_device(&Device::cpu())?)
            })
        },
    )
}
