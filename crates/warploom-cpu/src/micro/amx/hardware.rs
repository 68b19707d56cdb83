//! AMX's instructions. Their intrinsics are not stable, so they are inline assembly.

use std::arch::asm;
use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::cell::Cell;

use warploom_core::DType;

use super::{ROW_BYTES, SIDE, Tiles};
use crate::micro::x86::Answer;

/// Whether the processor has AMX for bf16 and bytes, under a system that we know how to ask for it.
pub(crate) fn is_present() -> bool {
    const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    static KNOWN: Answer = Answer::new();
    let has_bits =
        || __cpuid(0).eax >= 7 && __cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8;
    cfg!(target_os = "linux") && KNOWN.get_or(has_bits)
}

/// Asks Linux to let this process use the registers. Signal frames then grow by 8 KiB, so only a product that will use
/// them asks.
fn is_granted() -> bool {
    #[cfg(target_os = "linux")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: this request touches no memory.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Proves that this thread's tile registers are configured. The compiler never uses them itself.
pub(crate) struct Hardware(());

/// A palette, and then each register's bytes in a row and its rows. Palette 0 leaves the registers unused.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Configuration([u8; 16], [[u16; 8]; 2], [[u8; 8]; 2]);

static CONFIGURATION: Configuration =
    Configuration(1_u128.to_le_bytes(), [[ROW_BYTES as u16; 8], [0; 8]], [[SIDE as u8; 8], [0; 8]]);

thread_local! {
    /// The configuration that this thread had before ours, while ours is loaded.
    static FOUND: Cell<Option<Configuration>> = const { Cell::new(None) };
}

/// Gives this thread's tile registers back as they were configured. ggml, for one, configures them only once.
pub(crate) fn release() {
    if let Some(found) = FOUND.take() {
        // SAFETY: the process may use AMX, and the processor itself stored this configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const found, options(nostack, readonly)) };
    }
}

#[inline(always)]
fn expect_tile(bytes: &[u8], pitch: usize) {
    assert!(pitch.saturating_mul(SIDE - 1).saturating_add(ROW_BYTES) <= bytes.len());
}

impl Tiles for Hardware {
    fn is_available() -> bool {
        static KNOWN: Answer = Answer::new();
        KNOWN.get_or(|| is_present() && is_granted())
    }

    /// Loading a configuration drains the tile unit, so ours stays until [`release`].
    #[inline(always)]
    fn with(body: impl FnOnce(&mut Self)) {
        if FOUND.get().is_none() {
            assert!(Self::is_available());
            let mut found = CONFIGURATION;
            // SAFETY: the process may use AMX, `found` has room for a configuration, and ours is valid.
            unsafe {
                asm!("sttilecfg [{}]", "ldtilecfg [{}]", in(reg) &raw mut found, in(reg) &raw const CONFIGURATION, options(nostack))
            };
            FOUND.set(Some(found));
        }
        body(&mut Self(()));
    }

    #[inline(always)]
    fn zero<const T: usize>(&mut self) {
        // SAFETY: the registers are configured.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem)) };
    }

    #[inline(always)]
    fn load<const T: usize>(&mut self, bytes: &[u8], pitch: usize) {
        expect_tile(bytes, pitch);
        // SAFETY: the registers are configured, and the slice holds every row.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}*1]", const T, in(reg) bytes.as_ptr(), in(reg) pitch, options(nostack, readonly))
        };
    }

    #[inline(always)]
    fn stream<const T: usize>(&mut self, bytes: &[u8], pitch: usize) {
        expect_tile(bytes, pitch);
        // SAFETY: as above.
        unsafe {
            asm!("tileloaddt1 tmm{}, [{} + {}*1]", const T, in(reg) bytes.as_ptr(), in(reg) pitch, options(nostack, readonly))
        };
    }

    #[inline(always)]
    fn store<const T: usize>(&mut self, bytes: &mut [u8], pitch: usize) {
        expect_tile(bytes, pitch);
        // SAFETY: as above.
        unsafe {
            asm!("tilestored [{} + {}*1], tmm{}", in(reg) bytes.as_mut_ptr(), in(reg) pitch, const T, options(nostack))
        };
    }

    #[inline(always)]
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, elements: [DType; 2]) {
        macro_rules! instruction {
            ($name:literal) => {
                // SAFETY: the registers are configured, all to one shape.
                unsafe { asm!(concat!($name, " tmm{}, tmm{}, tmm{}"), const C, const A, const B, options(nostack, nomem)) }
            };
        }
        match elements {
            [DType::BF16, _] => instruction!("tdpbf16ps"),
            [DType::I8, DType::I8] => instruction!("tdpbssd"),
            [DType::I8, _] => instruction!("tdpbsud"),
            [_, DType::I8] => instruction!("tdpbusd"),
            _ => instruction!("tdpbuud"),
        }
    }
}
