//! Programs made of others: in turn, or side by side.

use std::collections::VecDeque;

use warploom_core::Result;

use crate::{Address, Argument, Buffer, Launch, Program, Target};

impl Program {
    /// What divides the address of scratch memory.
    pub const SCRATCH_ALIGNMENT: u64 = 256;

    /// This program as a part of a larger one, in which each of its buffers lies at `place` and its scalars start at
    /// `first_scalar`. The size of its scratch memory stays as it is.
    #[must_use]
    pub fn rebound(mut self, place: impl Fn(Buffer) -> Address, first_scalar: usize) -> Self {
        let moved = |address: &mut Address| {
            let Address { buffer, offset } = place(address.buffer);
            *address = Address { buffer, offset: offset + address.offset };
        };
        for Launch { arguments, constant_buffers, written_once, .. } in &mut self.launches {
            for argument in arguments {
                match argument {
                    Argument::Bits(_) => {}
                    Argument::Scalar(index) => *index += first_scalar,
                    Argument::Address(address) => moved(address),
                    Argument::TensorMap(map) => moved(&mut map.base),
                }
            }
            constant_buffers
                .iter_mut()
                .chain(written_once)
                .for_each(|buffer| *buffer = place(*buffer).buffer);
        }
        self
    }

    /// The program that runs `programs` one after the other, in the same scratch memory.
    pub fn in_turn(programs: impl IntoIterator<Item = Self>) -> Self {
        programs.into_iter().fold(Self::default(), |mut all, program| {
            all.launches.extend(program.launches);
            Self { scratch_bytes: all.scratch_bytes.max(program.scratch_bytes), ..all }
        })
    }

    /// The program that runs `programs`, none of which writes what another touches, at the same time. Each has scratch
    /// memory of its own. Their launches keep their order, and those that are alike become one.
    pub fn side_by_side(programs: impl IntoIterator<Item = Self>, target: &Target) -> Result<Self> {
        let (mut all, mut queues) = (Self::default(), Vec::new());
        for program in programs {
            let start = all.scratch_bytes.next_multiple_of(Self::SCRATCH_ALIGNMENT);
            let place =
                |buffer| Address { buffer, offset: if buffer == Buffer::Scratch { start as i64 } else { 0 } };
            all.scratch_bytes = start + program.scratch_bytes;
            queues.push(VecDeque::from(program.rebound(place, 0).launches));
        }
        loop {
            // A launch waits for those like it, as long as another can go first.
            let is_awaiting = |launch: &Launch| {
                queues.iter().any(|queue| queue.iter().position(|it| it.is_like(launch)) > Some(0))
            };
            let heads = queues.iter().filter_map(VecDeque::front);
            let Some(next) = heads.min_by_key(|launch| is_awaiting(launch)).cloned() else { return Ok(all) };
            let ready = queues.iter_mut().filter(|queue| queue.front().is_some_and(|it| it.is_like(&next)));
            all.launches.push(Launch::join(ready.filter_map(VecDeque::pop_front).collect(), target)?);
        }
    }
}
