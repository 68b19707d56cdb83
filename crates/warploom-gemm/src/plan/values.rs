//! The values that a plan's keys take, and their spellings.

use warploom_kernel::Family;

/// The largest number in a plan, small enough that products of a few cannot overflow.
const MAX_NUMBER: u32 = 1024;

/// A value that is written as part of one word.
pub(super) trait Word: Copy {
    /// Reads it from trimmed lower-case text.
    fn parse(text: &str) -> Option<Self>;
    fn text(self) -> String;
    /// What `parse` takes.
    fn expected() -> String;
}

/// A [`Word`] from a list of spellings, of which a value's first is the one printed.
macro_rules! spellings {
    ($type:ty { $($text:literal $(| $alias:literal)* => $value:expr,)* }) => {
        impl Word for $type {
            fn parse(text: &str) -> Option<Self> {
                match text {
                    $($text $(| $alias)* => Some($value),)*
                    _ => None,
                }
            }

            fn text(self) -> String {
                [$(($text, $value)),*].iter().filter(|known| known.1 == self).map(|known| known.0).collect()
            }

            fn expected() -> String {
                format!("one of {}", [$($text),*].join(", "))
            }
        }
    };
}

macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        spellings!($name { $($text => $name::$variant,)* });
    )*};
}

choices! {
    ThreadMap {
        /// One output.
        Single = "single",
        /// One contiguous tile.
        Block = "block",
        /// Sub-tiles a warp's width apart, so that neighbouring lanes read neighbouring vectors.
        Interleaved = "interleaved",
        /// Such sub-tiles along M, and single columns along N, so that a warp's stores are dense at any alignment.
        Strided = "strided",
    }
    Order {
        Rows = "rows",
        Columns = "columns",
    }
    Schedule {
        /// All of an inner step's fragments, then its multiplies.
        Simple = "simple",
        /// The next inner step's fragments, then this one's multiplies.
        Prefetch = "prefetch",
        /// Each fragment is multiplied as soon as it is read.
        Interleaved = "interleaved",
        /// As `Prefetch`, but half of a step's last multiplies wait for the next step, whose loads they hide.
        Rotated = "rotated",
    }
    Loading {
        /// Through registers.
        Sync = "sync",
        /// By each thread's asynchronous copies.
        Async = "async",
        /// By TMA.
        Tma = "tma",
    }
    Staging {
        Plain = "plain",
        Padded = "padded",
        Swizzled = "swizzled",
        /// There are no stages: each thread reads the operands of a tile of its own from global memory.
        None = "none",
    }
    Store {
        /// From each lane's own coordinates.
        Direct = "direct",
        /// After an exchange through shared memory, in wide vectors.
        Staged = "staged",
        /// By TMA.
        Tma = "tma",
        /// In aligned vectors, from staged rows that are shifted to fit an odd pitch.
        Shifted = "shifted",
    }
    Reduce {
        /// In a workspace in scratch memory, by a second kernel.
        Global = "global",
        /// In the shared memory of a cluster.
        Cluster = "cluster",
    }
}

impl Schedule {
    /// Whether fragments are read an inner step ahead of their multiplies.
    pub(crate) fn reads_ahead(self) -> bool {
        matches!(self, Self::Prefetch | Self::Rotated)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AtomKind {
    Fma,
    Matrix(Family),
}

spellings!(AtomKind {
    "fma" => AtomKind::Fma,
    "mma" => AtomKind::Matrix(Family::Mma),
    "wgmma" => AtomKind::Matrix(Family::Wgmma),
    "coopmat" => AtomKind::Matrix(Family::Coopmat),
    "mfma" => AtomKind::Matrix(Family::Mfma),
    "wmma" => AtomKind::Matrix(Family::Wmma),
});

spellings!(bool {
    "yes" | "true" | "on" | "1" => true,
    "no" | "false" | "off" | "0" => false,
});

spellings!([bool; 2] {
    "no" => [false, false],
    "a" => [true, false],
    "b" => [false, true],
    "both" | "yes" => [true, true],
});

/// A [`Word`] from each integer type and the range that it takes.
macro_rules! numbers {
    ($($type:ty: $range:expr),*) => {$(
        impl Word for $type {
            fn parse(text: &str) -> Option<Self> {
                text.parse().ok().filter(|number| $range.contains(number))
            }

            fn text(self) -> String {
                self.to_string()
            }

            fn expected() -> String {
                format!("a number from {} to {}", $range.start(), $range.end())
            }
        }
    )*};
}

numbers!(u32: 1..=MAX_NUMBER, u8: 0..=u8::MAX);

impl<const N: usize> Word for [u32; N] {
    fn parse(text: &str) -> Option<Self> {
        let sizes: Option<Vec<_>> = text.split(['x', '×', '*']).map(|size| u32::parse(size.trim())).collect();
        sizes?.try_into().ok()
    }

    fn text(self) -> String {
        self.map(|size| size.to_string()).join("x")
    }

    fn expected() -> String {
        format!("{N} numbers from 1 to {MAX_NUMBER}, joined by x")
    }
}

/// A number for A and one for B, written once if they are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pair(pub [u32; 2]);

impl Word for Pair {
    fn parse(text: &str) -> Option<Self> {
        let number = |text: &str| text.trim().parse().ok().filter(|&number| number <= MAX_NUMBER);
        let (a, b) = text.split_once('+').unwrap_or((text, text));
        Some(Self([number(a)?, number(b)?]))
    }

    fn text(self) -> String {
        let [a, b] = self.0;
        if a == b { a.to_string() } else { format!("{a}+{b}") }
    }

    fn expected() -> String {
        "a number, or one for A and one for B as in 2+4".into()
    }
}
