//! Plans: one choice for each part, written as one word.

mod values;

use std::fmt;
use std::str::FromStr;

use warploom_core::{Error, Result, ensure, error};

use values::Word;
pub(crate) use values::{AtomKind, Loading, Order, Pair, Reduce, Schedule, Staging, Store, ThreadMap};

/// The longest text that is parsed as a plan.
const MAX_TEXT: usize = 1024;

/// Each key has a type, and the value that it has where a whole plan's text leaves it out.
macro_rules! keys {
    ($($(#[$doc:meta])* $key:ident: $type:ty $(= $usual:expr)?,)*) => {
        /// One choice for each part of a kernel. It prints and parses as one word, such as
        /// `atom=wgmma,tile=128x256x64,..`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct Plan {
            $($(#[$doc])* pub(crate) $key: $type,)*
        }

        /// Some of a plan's choices. The planner makes the rest.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct PartialPlan {
            $(pub(crate) $key: Option<$type>,)*
        }

        pub(crate) const KEYS: &[&str] = &[$(stringify!($key)),*];

        impl From<&Plan> for PartialPlan {
            fn from(plan: &Plan) -> Self {
                Self { $($key: Some(plan.$key),)* }
            }
        }

        impl PartialPlan {
            fn set(&mut self, key: &str, text: &str) -> Result<()> {
                match key {
                    $(stringify!($key) => {
                        let value = <$type>::parse(text).ok_or_else(|| {
                            error!(Invalid, "{key}={text:?} in the plan: {key} takes {}", <$type>::expected())
                        })?;
                        let agrees = *self.$key.get_or_insert(value) == value;
                        ensure!(agrees, Invalid, "the plan gives {key} two different values");
                    })*
                    _ => return Err(error!(Invalid, "unknown plan key {key:?}; the keys are {}", KEYS.join(", "))),
                }
                Ok(())
            }

            /// Whether `plan` makes all of these choices.
            pub(crate) fn allows(&self, plan: &Plan) -> bool {
                $(self.$key.is_none_or(|value| value == plan.$key))&&*
            }

            fn words(&self) -> impl Iterator<Item = (&'static str, String)> {
                [$(self.$key.map(|value| (stringify!($key), value.text()))),*].into_iter().flatten()
            }

            /// The plan with these choices, and the usual ones where there are none.
            fn complete(&self) -> Result<Plan> {
                let missing = |key| error!(Invalid, "the plan does not say its {key}");
                Ok(Plan { $($key: self.$key $(.or(Some($usual)))?.ok_or_else(|| missing(stringify!($key)))?,)* })
            }
        }
    };
}

keys! {
    /// The instruction that multiplies.
    atom: AtomKind,
    /// M, N and K of a block's tile.
    tile: [u32; 3],
    /// A consumer's warps along M, N and K. Those along K slice each stage's K among them.
    warps: [u32; 3],
    /// The matrix atom's M, N and K.
    shape: [u32; 3] = [1; 3],
    /// With FMAs, which outputs each thread owns.
    threads: ThreadMap = ThreadMap::Interleaved,
    /// With FMAs, a warp's lanes along M, or with no stages along K.
    lanes: u32 = 1,
    /// With FMAs, the axis along which lanes are numbered first.
    order: Order = Order::Columns,
    /// K of one inner step.
    kstep: u32,
    /// When fragments are read from a stage.
    schedule: Schedule = Schedule::Simple,
    /// How tiles reach shared memory.
    loader: Loading,
    /// The producer warps that load A, and those that load B. With none, the multiplying warps load.
    loaders: Pair = Pair([0; 2]),
    /// Elements of A and of B in a thread's load.
    vector: Pair = Pair([1; 2]),
    /// Whether a stage takes the layout that the atom prefers, rather than the operand's own.
    transpose: bool = false,
    /// How a stage avoids bank conflicts.
    stage: Staging,
    /// The stages in the ring.
    stages: u32,
    /// How often each step of K fills the stage with A, and with B. The stage holds that share of the tile's K.
    fills: Pair = Pair([1; 2]),
    /// The steps of K that are prefetched to L2 while the previous kernel is still running.
    warm: u8 = 0,
    /// How the output is written.
    store: Store,
    /// Whether the epilogue's shared memory is that of the stages.
    alias: bool = false,
    /// Whether a tile is stored during the next one's multiplies.
    defer: bool = false,
    /// Whether TMA brings the epilogue's matrices through the ring, behind the last step of K.
    ahead: bool = false,
    /// The slices into which split-K cuts K.
    split: u32 = 1,
    /// Where the slices are added up.
    reduce: Reduce = Reduce::Global,
    /// The slices of K that one block sums one after the other, each from zero. That gives the bits of such a split.
    serial: u32 = 1,
    /// Whether blocks that a last wave leaves idle take over some of its tiles' K.
    streamk: bool = false,
    /// Blocks along M and N that share their loads.
    multicast: [u32; 2] = [1; 2],
    /// Whether a block stays for tile after tile.
    persistent: bool = false,
    /// Whether two consumers take tiles in turn.
    pingpong: bool = false,
    /// The steps by which a consumer's first warpgroup ends its last tile before the others.
    lead: u8 = 0,
    /// The blocks on an SM at once.
    blocks: u32 = 1,
    /// Whether an SM is left room for no more than its share of the blocks, if all run at once.
    spread: bool = false,
    /// Whether blocks may start while the previous kernel runs. If not, neighbouring tiles go to the SMs of one GPC.
    overlap: bool = true,
    /// Whether the kernel computes the transposed product.
    swap: bool = false,
    /// Whether the kernel's A, and its B, are first copied to an aligned layout.
    repack: [bool; 2] = [false; 2],
    /// Whether f32 operands are first cut into two f16 planes each, for an f16 atom to multiply.
    planes: bool = false,
}

impl Plan {
    /// The usual choices for FMAs, but for those that depend on sizes.
    pub(crate) fn fma() -> Self {
        let text = "atom=fma,tile=1x1x1,warps=1x1x1,kstep=1,schedule=prefetch,loader=sync,transpose=yes,stage=padded,\
                    stages=2,store=direct";
        text.parse().expect("the text is a whole plan")
    }

    /// The plan with no stages under which `lanes` lanes in each of `warps` warps share the K of a `tile`.
    pub(crate) fn unstaged(tile: [u32; 3], lanes: u32, warps: u32) -> Self {
        let (schedule, stage, warps) = (Schedule::Simple, Staging::None, [1, 1, warps]);
        Self { tile, lanes, warps, schedule, transpose: false, stage, stages: 1, ..Self::fma() }
    }

    /// The consumers in a block: sets of warps that each multiply a tile of their own.
    pub(crate) fn consumers(&self) -> u32 {
        1 + u32::from(self.pingpong)
    }

    /// The warps in one consumer.
    pub(crate) fn consumer_warps(&self) -> u32 {
        self.warps.iter().product()
    }

    /// The slices of K that are summed apart, by several blocks or by one.
    pub(crate) fn slices(&self) -> u32 {
        self.split * self.serial
    }

    /// The slices of K whose blocks form one cluster.
    pub(crate) fn cluster_split(&self) -> u32 {
        if self.reduce == Reduce::Cluster { self.split } else { 1 }
    }

    /// Whether its atom is a `wgmma` of 8-bit operands, which a quantised weight meets with rounded activations.
    pub(crate) fn has_8_bit_atom(&self) -> bool {
        self.atom == AtomKind::Matrix(warploom_kernel::Family::Wgmma) && self.shape[2] == 32
    }

    /// Whether slices of K go to a workspace in scratch memory, for a second kernel to add up.
    pub(crate) fn has_workspace(&self) -> bool {
        self.split > self.cluster_split()
    }

    /// The blocks in a cluster.
    pub(crate) fn cluster(&self) -> u32 {
        self.cluster_split() * self.multicast[0] * self.multicast[1]
    }

    /// Whether some warps only load, and the others only multiply.
    pub(crate) fn is_warp_specialized(&self) -> bool {
        self.loader == Loading::Tma || self.loaders.0 != [0; 2]
    }

    /// Whether `key` means anything beside the other choices.
    fn reads(&self, key: &str) -> bool {
        match key {
            "shape" => self.atom != AtomKind::Fma,
            "threads" | "lanes" | "order" => self.atom == AtomKind::Fma,
            "loaders" | "vector" | "transpose" => self.loader != Loading::Tma,
            "warm" => self.loader == Loading::Tma || self.warm > 0 && !self.is_warp_specialized(),
            "multicast" | "ahead" | "lead" => self.loader == Loading::Tma,
            "pingpong" | "defer" => self.is_warp_specialized(),
            "planes" => self.planes,
            "fills" => self.schedule == Schedule::Rotated,
            "spread" => self.spread,
            "overlap" => !self.overlap,
            "streamk" => self.streamk,
            "reduce" => self.split > 1,
            "serial" => self.serial > 1,
            _ => true,
        }
    }
}

impl PartialPlan {
    /// These choices, and if they are a whole plan as it prints, also the usual ones that its text leaves out.
    pub(crate) fn with_implied(self) -> Self {
        let says = |key| self.words().any(|(said, _)| said == key);
        let is_whole = |plan: &Plan| KEYS.iter().all(|&key| !plan.reads(key) || says(key));
        let whole = self.stages.and_then(|_| self.complete().ok()).filter(is_whole);
        // An atom that has no f32 implies planes.
        whole.map_or(self, |plan| Self { planes: self.planes, ..(&plan).into() })
    }
}

fn write_words(f: &mut fmt::Formatter, words: impl Iterator<Item = (&'static str, String)>) -> fmt::Result {
    f.pad(&words.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","))
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_words(f, PartialPlan::from(self).words().filter(|(key, _)| self.reads(key)))
    }
}

impl fmt::Display for PartialPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_words(f, self.words())
    }
}

impl FromStr for PartialPlan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_TEXT, Invalid, "a plan has at most {MAX_TEXT} bytes, not {}", text.len());
        let mut plan = Self::default();
        let text = text.to_lowercase();
        for choice in text.split([',', ';', '\n']).map(str::trim).filter(|it| !["", "default"].contains(it)) {
            let (key, value) = choice
                .split_once('=')
                .ok_or_else(|| error!(Invalid, "{choice:?} in the plan is not of the form key=value"))?;
            ensure!(
                !value.contains('='),
                Invalid,
                "{choice:?} in the plan needs a comma between its choices"
            );
            plan.set(key.trim(), value.trim())?;
        }
        Ok(plan)
    }
}

impl FromStr for Plan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<PartialPlan>()?.complete()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_parses_as_people_type_it() {
        let typed: PartialPlan = " Atom=WGMMA, tile = 128 × 256 X 64,alias=true,vector=8+8,".parse().unwrap();
        assert_eq!(typed.to_string(), "atom=wgmma,tile=128x256x64,vector=8,alias=yes");
        assert_eq!("Default; stages=2".parse::<PartialPlan>(), "stages=2".parse());
    }

    #[test]
    fn a_mistake_says_what_was_expected() {
        let mistake = |text: &str| text.parse::<PartialPlan>().unwrap_err().to_string();
        assert!(mistake("tiles=1").contains("the keys are atom, tile"));
        assert!(mistake("loader=dma").contains("sync, async, tma"));
        assert!(mistake("tile=128x256").contains("3 numbers"));
        assert!(mistake("atom=mma stages=3").contains("needs a comma"));
        assert!(mistake("stages=0").contains("from 1"));
        assert!(mistake("stages=2,stages=3").contains("two different"));
    }
}
