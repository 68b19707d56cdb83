//! One launch, with its arguments bound.

use std::cell::Cell;

use warploom_core::{Result, ensure, error};

use super::Setup;
use super::code::Code;
use super::headroom::Headroom;
use super::memory::Memory;
use super::place::{Place, RegionId};
use crate::{Address, Argument, Buffer, Launch, Target, TensorMap};

/// What all clusters of a launch have in common.
pub(super) struct Grid<'a> {
    pub code: Code<'a>,
    pub launch: &'a Launch,
    pub target: &'a Target,
    pub setup: &'a Setup<'a>,
    /// The bits of each argument. Those of a tensor map are its base's address.
    pub bits: Vec<u64>,
    pub scratch: RegionId,
    /// Where [`Launch::constant_buffers`] lie.
    pub constant_buffers: Vec<RegionId>,
    /// Where [`Launch::written_once`] lie.
    pub written_once: Vec<RegionId>,
    pub is_dependent: bool,
    /// The registers of each warp of a cluster. Clusters take turns with them, so constants are set only once.
    pub files: Vec<Vec<Cell<u64>>>,
}

impl<'a> Grid<'a> {
    pub(super) fn new(
        launch: &'a Launch,
        target: &'a Target,
        setup: &'a Setup<'a>,
        scratch: u64,
        headroom: &mut Headroom,
    ) -> Result<Self> {
        let (kernel, code) = (&*launch.kernel, Code::new(&launch.kernel));
        let bits = launch.arguments.iter().map(|argument| bind(argument, setup, scratch));
        let region =
            |&buffer: &Buffer| base(buffer, setup, scratch).ok().map(|base| Place::global(base).region);
        let warps = launch.cluster * kernel.threads / kernel.warp_size;
        let file = code.register_file();
        headroom.take(u64::from(warps) * size_of_val(&*file) as u64)?;
        Ok(Self {
            launch,
            target,
            setup,
            bits: bits.collect::<Result<_>>()?,
            scratch: Place::global(scratch).region,
            constant_buffers: launch.constant_buffers.iter().filter_map(region).collect(),
            written_once: launch.written_once.iter().filter_map(region).collect(),
            is_dependent: kernel.is_dependent(),
            files: vec![file; warps as usize],
            code,
        })
    }

    /// The base of a tensor map that begins outside every allocation in `memory`, if one does. The hardware faults on
    /// such a map even if all of its boxes lie within one.
    pub(super) fn stray_map(&self, memory: &mut Memory) -> Option<u64> {
        let bound = self.launch.arguments.iter().zip(&self.bits);
        let maps = bound.filter(|(argument, _)| matches!(argument, Argument::TensorMap(_)));
        maps.map(|(_, &base)| base).find(|&base| {
            let (window, offset) = Memory::split(base);
            !memory.region(window).is_some_and(|region| region.holds(offset, 1))
        })
    }
}

fn bind(argument: &Argument, setup: &Setup, scratch: u64) -> Result<u64> {
    let address = |&Address { buffer, offset }| {
        base(buffer, setup, scratch).map(|base| base.wrapping_add_signed(offset))
    };
    match argument {
        Argument::Bits(bits) => Ok(*bits),
        Argument::Scalar(index) => given("scalar", setup.scalars, *index),
        Argument::Address(place) => address(place),
        Argument::TensorMap(map) => {
            let (base, alignment) = (address(&map.base)?, TensorMap::ALIGNMENT.into());
            ensure!(
                base.is_multiple_of(alignment),
                Invalid,
                "a tensor map's base {base:#x} is not aligned to {alignment}"
            );
            Ok(base)
        }
    }
}

fn base(buffer: Buffer, setup: &Setup, scratch: u64) -> Result<u64> {
    match buffer {
        Buffer::Bound(index) => given("buffer", setup.buffers, index),
        Buffer::Scratch => Ok(scratch),
    }
}

fn given(what: &str, list: &[u64], index: usize) -> Result<u64> {
    let missing = || error!(Invalid, "the kernel uses {what} {index}, but {} are given", list.len());
    list.get(index).copied().ok_or_else(missing)
}
