//! Small kernels that between them use everything that the emitter can print.

use warploom::{DType, Result};
use warploom_driver::{Allocation, Backend, Loaded, Stream};
use warploom_kernel::{
    Atom, Buffer, Builder, Capability, Launch, MmaOperand, Program, Role, Space, Target, Type, Value,
};

const OUTPUT: Buffer = Buffer::Bound(0);

pub(crate) fn program(launch: Launch) -> Program {
    Program { launches: vec![launch], scratch_bytes: 0 }
}

/// Runs a kernel on an output of `words` zero words, and gives them back.
pub(crate) fn run(backend: &dyn Backend, launch: Launch, words: usize) -> Result<Vec<u32>> {
    let (mut bytes, stream) = (vec![0; 4 * words], Stream::default());
    let output = Allocation::new(backend, bytes.len() as u64, stream)?;
    // SAFETY: each kernel here keeps within the words that it is run with.
    unsafe {
        backend.upload(output.address(), &bytes, stream)?;
        Loaded::new(backend, &program(launch))?.launch(&[output.address()], &[], None, stream)?;
        backend.download(output.address(), &mut bytes, stream)?;
    }
    Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
}

/// A small integer that is neither symmetric in its coordinates nor the same for both factors.
pub(crate) fn element<T>(role: Role, [row, k]: [T; 2]) -> T
where
    T: std::ops::Add<Output = T> + std::ops::Mul<u32, Output = T> + std::ops::Rem<u32, Output = T>,
{
    (row * (3 + 4 * role as u32) + k * (5 - 3 * role as u32)) % 131
}

/// What is taken from each [`element`], so that a signed type has negative ones.
pub(crate) fn centre(atom: &Atom) -> i32 {
    if atom.input == DType::U8 { -100 } else { 60 }
}

/// Writes `2 * a * b + 1` in row-major `i32`, by two multiplies of one atom.
pub(crate) fn product(target: &Target, atom: &Atom) -> Launch {
    let k = Builder::new("product", target, atom.threads);
    let places = |role| {
        let layout = atom.layout(role).unwrap();
        let origin = layout.origin(k.lane());
        (0..layout.slot_count()).map(move |slot| [0, 1].map(|axis| origin[axis] + layout.offset(slot)[axis]))
    };
    let [a, b] = [Role::A, Role::B].map(|role| {
        let number = |place| {
            (element::<Value>(role, place).to(Type::I32) - centre(atom)).to(Type::holding(atom.input))
        };
        k.pack(atom.input, &Vec::from_iter(places(role).map(number)))
    });
    let sum = k.fragment(atom, Role::Accumulator);
    sum.fill(1);
    k.for_range(0, k.argument(1), |_| sum.accumulate(MmaOperand::Words(&a), MmaOperand::Words(&b)));
    sum.accumulate(MmaOperand::Words(&a), MmaOperand::Words(&b));
    sum.set(0, sum.get(0) + 0);
    for (slot, [row, column]) in (0..).zip(places(Role::Accumulator)) {
        let address = k.pointer(OUTPUT) + ((row * atom.shape[1] + column) * 4).to(Type::I64);
        k.store(Space::Global, DType::I32, address, sum.get(slot), true);
    }
    k.finish(1).unwrap()
}

/// A kernel that writes rows of [`Self::WIDTH`] words, one from each thread.
pub(crate) struct Operations {
    pub launch: Launch,
    /// What each row holds. It is an approximate f32 if this starts with `about`.
    pub rows: Vec<String>,
}

impl Operations {
    const THREADS: u32 = 128;
    const BLOCKS: u32 = 2;
    pub(crate) const WIDTH: u32 = Self::THREADS * Self::BLOCKS;

    /// Every operation but the multiply, on every pair of some awkward numbers.
    pub(crate) fn new(target: &Target) -> Self {
        let k = Builder::new("operations", target, Self::THREADS);
        let mut rows = Rows { k: &k, output: k.pointer(OUTPUT), names: Vec::new() };
        for ty in [Type::I32, Type::U32, Type::I64, Type::U64, Type::F32, Type::F64] {
            rows.arithmetic(ty);
        }
        rows.words();
        rows.control();
        rows.memory();
        let rows = rows.names;
        Self { launch: k.finish(Self::BLOCKS).unwrap(), rows }
    }
}

struct Rows<'k> {
    k: &'k Builder,
    output: Value<'k>,
    names: Vec<String>,
}

impl<'k> Rows<'k> {
    fn index(&self) -> Value<'k> {
        self.k.block() * Operations::THREADS + self.k.thread()
    }

    /// The address of a new row.
    fn row(&mut self, name: &str) -> Value<'k> {
        self.names.push(name.into());
        self.output + (self.names.len() as u32 - 1) * Operations::WIDTH * 4
    }

    fn put(&mut self, name: &str, value: Value<'k>) {
        let value = match value.ty() {
            Type::Bool => value.to(Type::U32),
            // A NaN's bits are left open.
            ty if ty.is_float() => value.eq(value).select(value, 12345),
            _ => value,
        };
        for word in value.to_words() {
            let address = self.row(name) + (self.index() * 4).to(Type::I64);
            self.k.store_words(Space::Global, address, 4, &[word], true);
        }
    }

    fn pair(&self, ty: Type) -> [Value<'k>; 2] {
        let floats = [-0.0, 1.0, -2.5, 3.5, 0.1, 1e-7, 65520.0, -3e9, 5e9, 1e30, f64::INFINITY, f64::NAN];
        let integers = [0, 1, -1, 7, -7, 33, 0x80, 0x7FFF_FFFF, 0x8000_0000, 0x80FF_7F01, i64::MAX, i64::MIN];
        let number = |index: usize| match ty.is_float() {
            true => self.k.constant(ty, floats[index]),
            false => self.k.constant(Type::I64, integers[index]).to(ty),
        };
        [self.index() % 12, self.index() / 12].map(|which| {
            (1..12).fold(number(0), |rest, index| which.eq(index).select(number(index as usize), rest))
        })
    }

    fn arithmetic(&mut self, ty: Type) {
        let [a, b] = self.pair(ty);
        let mut results = vec![
            ("a + b", a + b),
            ("a - b", a - b),
            ("a * b", a * b),
            ("a / b", b.ne(0).select(a / b, 0)),
            ("-a", -a),
            ("a * b + a", a.mul_add(b, a)),
            ("min", a.min(b)),
            ("max", a.max(b)),
            ("a == b", a.eq(b)),
            ("a != b", a.ne(b)),
            ("a < b", a.lt(b)),
            ("a <= b", a.le(b)),
            ("logic", (!a.lt(b) & a.ne(1)) ^ (b.eq(1) | a.eq(b))),
            ("to i32", a.to(Type::I32)),
            ("to u32", a.to(Type::U32)),
            ("to f32", a.to(Type::F32)),
            ("to f64", a.to(Type::F64)),
            ("shuffle", self.k.shuffle(a, self.k.lane() ^ 21)),
        ];
        if ty.is_float() {
            results.extend([("abs", a.abs()), ("sqrt", a.sqrt()), ("two roundings", a * b - b * b)]);
        } else {
            let shift = b.to(Type::U32) % ty.bits();
            results.extend([("a % b", b.ne(0).select(a % b, 0)), ("a / 7", a / 7), ("bits", !a & b | a ^ 5)]);
            results.extend([("a << b", a << shift), ("a >> b", a >> shift), ("a >> 3", a >> 3)]);
            results.extend([("to i64", a.to(Type::I64)), ("to u64", a.to(Type::U64))]);
        }
        results.into_iter().for_each(|(name, value)| self.put(&format!("{ty} {name}"), value));
    }

    fn words(&mut self) {
        let (k, [a, b], [x, y]) = (self.k, self.pair(Type::U32), self.pair(Type::F32));
        self.put("unsigned dot", a.add_dot4(a, b));
        self.put("signed dot", a.to(Type::I32).add_dot4(a, b));
        self.put("funnel", a.funnel_shift(b, self.index()));
        for dtype in [DType::F16, DType::BF16] {
            for number in k.unpack(dtype, &k.pack(dtype, &[x, y]), 2) {
                self.put(&format!("through {dtype}"), number);
            }
        }
        self.put("about exp", x.exp());
        self.put("about ln", x.ln());
        self.put("about 1 / x", x.recip());
        self.put("place", k.warp() * 100 + k.blocks());
    }

    fn control(&mut self) {
        let (k, thread) = (self.k, self.k.thread());
        let [x, y, tests] = [1, 2, 0].map(|first| k.variable(Type::U32, first));
        k.for_step(thread % 3, thread % 11, 2, |index| {
            let (old_x, old_y) = (x.get(), y.get());
            k.if_else((index % 3).eq(0), || x.set(old_y), || k.when(thread.gt(50), || x.set(old_y + index)));
            y.set(old_x);
            let test = || {
                tests.set(tests.get() + 1);
                (y.get() % 5).ne(0)
            };
            k.while_loop(test, || y.set(y.get() + 7));
        });
        [("x", x), ("y", y), ("tests", tests)].into_iter().for_each(|(name, it)| self.put(name, it.get()));
    }

    fn memory(&mut self) {
        let (k, thread) = (self.k, self.k.thread());
        let words = [1, 2, 3, 4].map(|word| (self.index() + word) * 0x9E37_79B9_u32);
        let tile = k.shared("tile", 16 * Operations::THREADS, 16);
        for bytes in [16, 8, 4, 2, 1] {
            let data = &words[4 - u32::div_ceil(bytes, 4) as usize..];
            k.store_words(Space::Shared, tile + thread * 16, bytes, data, (thread % 17).lt(bytes + 1));
            k.barrier();
            for word in k.load_words(Space::Shared, tile + (thread ^ 77) * 16, bytes, (thread % 5).ne(0)) {
                self.put(&format!("{bytes} shared bytes"), word);
            }
            k.barrier();

            if k.target().has(Capability::BufferStores) {
                // The range ends in the middle of a store.
                let base = self.row(&format!("buffer store of {bytes} bytes"));
                let offset = (thread % 3).ne(0).select(self.index() * bytes, 1_u32 << 31);
                k.buffer_store(base, 41 * bytes - 1, offset, bytes, data);
            }
        }
        k.store_words(Space::Shared, tile + thread * 4, 4, &words[..1], true);
        k.warp_barrier();
        self.put("a neighbour's word", k.load(Space::Shared, DType::U32, tile + (thread ^ 1) * 4, true));
        k.atomic_add(Space::Global, self.row("atomic") + (thread % 7 * 4).to(Type::I64), thread);
    }
}
