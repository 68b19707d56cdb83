//! Loads, stores, and what else passes between threads.

use super::text::{Function, Label, Operand, suffix, vector};
use super::{Emitter, SHARED, ZEROS};
use crate::Space;
use crate::ir::{Access, ValueId};
use crate::target::Generation;

/// The last word of a buffer resource on CDNA: a 32-bit data format.
const CDNA_BUFFER_FLAGS: u32 = 0x0002_0000;
/// The last word of a buffer resource on RDNA 3 and 4: that data format, and a field that selects the range check that
/// goes by byte offset.
const RDNA_BUFFER_FLAGS: u32 = 0x3100_4000;

impl Emitter<'_> {
    pub(super) fn load(&mut self, access: &Access) -> Vec<Operand> {
        if access.space == Space::Shared && std::mem::take(&mut self.has_multiplied) {
            // The kernel has chosen how far ahead to read. LLVM would read further, until the registers run out.
            self.function.call_void("amdgcn.sched.barrier", &[&Operand::word(0)]);
        }
        let (bytes, words) = (access.bytes, access.bytes.div_ceil(4));
        let ty = if bytes < 4 { format!("i{}", 8 * bytes) } else { vector(words, "i32") };
        let hint = if access.space == Space::ReadOnly { ", !invariant.load !{}" } else { "" };
        let load = |f: &mut Function, pointer: &Operand| {
            f.compute(&ty, format_args!("load {ty}, {pointer}, align {bytes}{hint}"))
        };
        let loaded = match (access.space, access.mask) {
            // LLVM schedules within basic blocks. With a branch round each load, it would sink a loop's multiplies
            // to the last block, and spill their operands.
            (Space::Global | Space::ReadOnly, Some(mask)) => {
                let (mask, pointer) = (self.value(mask), self.pointer(access));
                let pointer = self.function.select(&mask, &pointer, &Operand::new(&pointer.ty, ZEROS));
                load(&mut self.function, &pointer)
            }
            _ => self.read(access, load),
        };
        let loaded = self.function.cast("zext", &loaded, &vector(words, "i32"));
        (0..words).map(|word| self.function.extract(&loaded, word, "i32")).collect()
    }

    pub(super) fn store(&mut self, access: &Access, words: &[ValueId]) {
        let data = self.data(words, access.bytes);
        self.masked(access, |f, pointer| {
            f.run(format_args!("store {data}, {pointer}, align {}", access.bytes))
        });
    }

    pub(super) fn atomic_add(&mut self, access: &Access, addend: ValueId) -> Operand {
        let addend = self.value(addend);
        self.read(access, |f, pointer| {
            f.compute("i32", format_args!("atomicrmw add {pointer}, {addend} syncscope(\"agent\") monotonic"))
        })
    }

    pub(super) fn buffer_store(&mut self, range: [ValueId; 3], bytes: u32, words: &[ValueId]) {
        let [base, size, offset] = range.map(|id| self.value(id));
        let data = self.data(words, bytes);
        let is_rdna = self.generation >= Some(Generation::Rdna3);
        let flags = Operand::word(if is_rdna { RDNA_BUFFER_FLAGS } else { CDNA_BUFFER_FLAGS });
        let f = &mut self.function;

        let base = f.cast("bitcast", &base, "<2 x i32>");
        let [low, high] = [0, 1].map(|word| f.extract(&base, word, "i32"));
        // The base has 48 bits. Those above are the stride and the swizzle, which a raw buffer lacks.
        let high = f.binary("and", &high, 0xFFFF);
        // The hardware checks a wide store word by word. Ending the range where a store would drops it whole.
        let end = f.binary("add", &low, &size.name);
        let excess = f.binary("and", &end, bytes - 1);
        let size = f.call("i32", "usub.sat.i32", &[&size, &excess]);

        let resource = f.gather(&[low, high, size, flags]);
        let none = Operand::word(0);
        let name = format!("amdgcn.raw.buffer.store.{}", suffix(&data.ty));
        f.call_void(&name, &[&data, &resource, &offset, &none, &none]);
    }

    pub(super) fn shuffle(&mut self, value: ValueId, lane: ValueId) -> Operand {
        let (value, lane, f) = (self.value(value), self.value(lane), &mut self.function);
        let (word, byte) = (f.cast("bitcast", &value, "i32"), f.binary("shl", &lane, 2));
        let word = f.call("i32", "amdgcn.ds.bpermute", &[&byte, &word]);
        f.cast("bitcast", &word, &value.ty)
    }

    /// Calls the barrier `intrinsic` between two fences of `scope`, since it orders no memory by itself.
    pub(super) fn barrier(&mut self, scope: &str, intrinsic: &str) {
        self.function.run(format_args!("fence syncscope(\"{scope}\") release"));
        self.function.call_void(intrinsic, &[]);
        self.function.run(format_args!("fence syncscope(\"{scope}\") acquire"));
    }

    /// Some words as one operand of `bytes` bytes.
    pub(super) fn data(&mut self, words: &[ValueId], bytes: u32) -> Operand {
        let words: Vec<_> = words.iter().map(|&word| self.value(word)).collect();
        let data = self.function.gather(&words);
        if bytes < 4 { self.function.cast("trunc", &data, &format!("i{}", 8 * bytes)) } else { data }
    }

    /// Emits `read` on the pointer of `access`. Its result is zero in the lanes that are masked off.
    fn read(&mut self, access: &Access, read: impl FnOnce(&mut Function, &Operand) -> Operand) -> Operand {
        let (value, paths) = self.masked(access, read);
        let Some([skipped, taken]) = paths else { return value };
        let phi = self.function.phi(&Operand::zero(&value.ty), skipped);
        self.function.finish_phi(phi, &value, taken)
    }

    /// Emits an instruction on the access's pointer. If there is a mask, also gives the basic blocks from which
    /// lanes arrive that skipped it, and that ran it.
    fn masked<T>(
        &mut self,
        access: &Access,
        instruction: impl FnOnce(&mut Function, &Operand) -> T,
    ) -> (T, Option<[Label; 2]>) {
        let pointer = self.pointer(access);
        let (mask, f) = (access.mask.map(|mask| self.value(mask)), &mut self.function);
        let Some(mask) = mask else { return (instruction(f, &pointer), None) };
        let [inside, end] = f.labels();
        let skipped = f.branch_if(&mask, inside, end);
        f.enter(inside);
        let result = instruction(f, &pointer);
        f.jump(end);
        f.enter(end);
        (result, Some([skipped, inside]))
    }

    fn pointer(&mut self, access: &Access) -> Operand {
        let (mut address, f) = (self.value(access.address), &mut self.function);
        if access.offset != 0 {
            address = f.binary("add", &address, access.offset);
        }
        match access.space {
            Space::Global | Space::ReadOnly => f.cast("inttoptr", &address, "ptr addrspace(1)"),
            Space::Shared | Space::Cluster => {
                let ty = "ptr addrspace(3)";
                f.compute(ty, format_args!("getelementptr i8, {ty} {SHARED}, {address}"))
            }
        }
    }
}
