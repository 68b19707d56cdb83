//! How a tile lies in shared memory.

use std::ops::{Add, BitXor, Div, Mul, Rem};

/// A permutation of the 16-byte chunks within each row, by the XOR of address bits 7 and up into bits 4 and up.
/// It repeats every 8 rows, and spreads a column of chunks over all banks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Swizzle {
    /// Chunks stay in place.
    None = 16,
    /// For rows of 32 bytes.
    Bytes32 = 32,
    /// For rows of 64 bytes.
    Bytes64 = 64,
    /// For rows of 128 bytes.
    Bytes128 = 128,
}

impl Swizzle {
    /// The widest swizzle whose rows divide `bytes`.
    pub fn dividing(bytes: u32) -> Self {
        let divides = |swizzle: &Self| bytes.is_multiple_of(swizzle.bytes());
        [Self::Bytes128, Self::Bytes64, Self::Bytes32].into_iter().find(divides).unwrap_or(Self::None)
    }

    /// The bytes in a row.
    pub fn bytes(self) -> u32 {
        self as u32
    }

    /// Where the byte at an offset from a multiple of 8 rows goes.
    pub fn apply<T>(self, offset: T) -> T
    where
        T: Copy + BitXor<Output = T> + Mul<u32, Output = T> + Div<u32, Output = T> + Rem<u32, Output = T>,
    {
        offset ^ (offset / 128 % (self.bytes() / 16) * 16)
    }
}

/// Rows of contiguous bytes. Each row is cut into pieces of `width`; the first pieces of all rows form the first
/// panel, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedLayout {
    /// The number of rows.
    pub rows: u32,
    /// The bytes of a row that lie in one panel.
    pub width: u32,
    /// The number of panels.
    pub panels: u32,
    /// Bytes from one row to the next within a panel.
    pub pitch: u32,
    /// The permutation within each panel.
    pub swizzle: Swizzle,
}

impl SharedLayout {
    /// Whole rows, each followed by `padding` unused bytes.
    pub fn padded(rows: u32, row_bytes: u32, padding: u32) -> Self {
        Self { rows, width: row_bytes, panels: 1, pitch: row_bytes + padding, swizzle: Swizzle::None }
    }

    /// Panels of the swizzle's width, which divides `row_bytes`. `rows` is a multiple of 8.
    pub fn swizzled(rows: u32, row_bytes: u32, swizzle: Swizzle) -> Self {
        let width = swizzle.bytes();
        Self { rows, width, panels: row_bytes / width, pitch: width, swizzle }
    }

    /// Bytes from one panel to the next.
    pub fn panel_bytes(&self) -> u32 {
        self.rows * self.pitch
    }

    /// The size of the whole tile.
    pub fn bytes(&self) -> u32 {
        self.panels * self.panel_bytes()
    }

    /// What must divide the tile's address: the swizzle's period, or else the widest access.
    pub fn alignment(&self) -> u32 {
        if self.swizzle == Swizzle::None { 16 } else { 8 * self.swizzle.bytes() }
    }

    /// Where a byte of a row lies, for numbers on the host or [`Value`](crate::Value)s in a kernel.
    pub fn offset<T>(&self, row: T, byte: T) -> T
    where
        T: Copy + Add<Output = T> + BitXor<Output = T>,
        T: Mul<u32, Output = T> + Div<u32, Output = T> + Rem<u32, Output = T>,
    {
        let (panel, byte) =
            if self.panels == 1 { (None, byte) } else { (Some(byte / self.width), byte % self.width) };
        // The swizzle's bits come from the row alone, which lets a kernel share them between a row's accesses.
        let start = row * self.pitch;
        let within = start + (byte ^ (start / 128 % (self.swizzle.bytes() / 16) * 16));
        panel.map_or(within, |panel| within + panel * self.panel_bytes())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_swizzled_column_of_chunks_covers_every_bank() {
        for swizzle in [Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128] {
            let layout = SharedLayout::swizzled(16, 256, swizzle);
            for byte in (0..256).step_by(16) {
                let banks: BTreeSet<_> = (8..16).map(|row| layout.offset(row, byte) % 128).collect();
                assert_eq!(banks.len(), 8, "{swizzle:?} at {byte}");
            }
            assert_eq!(layout.offset(13, 20), swizzle.apply(13 * layout.pitch + 20));
        }
    }
}
