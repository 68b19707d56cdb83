//! Whatever an author does with the builder ends in a kernel that every later stage takes, or in an error that
//! names the author's line.

use warploom_core::DType;
use warploom_core::random::Random;
use warploom_kernel::sim::{self, Memory, Setup};
use warploom_kernel::{Barrier, Builder, Precision, Program, Space, Target, Type, Value, emit};

const TYPES: [Type; 7] = [Type::Bool, Type::I32, Type::U32, Type::I64, Type::U64, Type::F32, Type::F64];
const SPACES: [Space; 4] = [Space::Global, Space::ReadOnly, Space::Shared, Space::Cluster];
const NUMBERS: [u32; 12] = [0, 1, 2, 3, 4, 8, 16, 31, 32, 64, 1 << 31, u32::MAX];

/// An author who picks operations at random, and usually but not always gives them values of the right type.
struct Author<'k> {
    k: &'k Builder,
    random: Random,
    /// With those of closed branches, and one of another kernel.
    values: Vec<Value<'k>>,
}

impl<'k> Author<'k> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len() as u64) as usize]
    }

    fn any(&mut self) -> Value<'k> {
        self.pick(&self.values.clone())
    }

    fn of(&mut self, ty: Type) -> Value<'k> {
        let fitting: Vec<_> = self.values[1..].iter().copied().filter(|value| value.ty() == ty).collect();
        if self.random.below(12) == 0 { self.any() } else { self.pick(&fitting) }
    }

    fn compute(&mut self) -> Value<'k> {
        let (k, ty, other, number) = (self.k, self.pick(&TYPES), self.pick(&TYPES), self.pick(&NUMBERS));
        let (a, b, word, test) = (self.of(ty), self.of(ty), self.of(Type::U32), self.of(Type::Bool));
        let dtype = self.pick(DType::ALL);
        match self.random.below(24) {
            0 => a + b,
            1 => a * number - b,
            2 => a / b + a / number,
            3 => a % b + a % number,
            4 => a & b | !a ^ b,
            5 => a << word >> number,
            6 => -a.min(b),
            7 => a.lt(b) | a.ne(b),
            8 => a.to(other),
            9 => a.bitcast(other),
            10 => word.join(word, other),
            11 => test.select(a, b),
            12 => a.mul_add(b, 1.5),
            13 => a.add_dot4(word, word),
            14 => word.funnel_shift(word, number),
            15 => a.abs().sqrt().recip(),
            16 => a.exp().ln(),
            17 => a.erf().tanh(Precision::Coarse).sigmoid(Precision::Full),
            18 => k.pack(dtype, &[a, b])[0],
            19 => k.unpack(dtype, &[word, word], number.max(1))[0],
            20 => k.shuffle(a, word),
            21 => k.in_block(word, number),
            22 => k.constant(ty, number),
            _ => a.to_words()[0],
        }
    }

    fn act(&mut self, depth: u32) {
        let (k, space, number, dtype) =
            (self.k, self.pick(&SPACES), self.pick(&NUMBERS), self.pick(DType::ALL));
        let address =
            self.of(if matches!(space, Space::Global | Space::ReadOnly) { Type::I64 } else { Type::U32 });
        let (value, word, test) = (self.compute(), self.of(Type::U32), self.of(Type::Bool));
        self.values.push(value);
        match self.random.below(if depth < 2 { 20 } else { 17 }) {
            0 => self.values.push(k.load(space, dtype, address, test)),
            1 => k.store(space, dtype, address, value, test),
            2 => self.values.extend(k.load_words(space, address, number, test)),
            3 => k.store_words(space, address, number, &[word], true),
            4 => self.values.push(k.atomic_add(space, address, word)),
            5 => self.values.extend(k.load_matrices(word, number, true)),
            6 => k.copy_async(word, address, number, word),
            7 => k.named_barrier(word, number),
            8 => Barrier::at(word).nth(number).init(number),
            9 => Barrier::at(word).in_block(number).arrive(),
            10 => Barrier::at(word).wait(word),
            11 => self.values.push(k.shared("more", number, self.random.below(5) as u32)),
            12 => k.set_cluster(number),
            13 => k.set_blocks_per_core(number),
            14..17 => {
                let variable = k.variable(value.ty(), value);
                k.store(Space::Global, dtype, k.tensor(0), variable.get(), true);
            }
            17 => k.when(test, || self.act(depth + 1)),
            18 => k.for_step(word, number, word, |_| self.act(depth + 1)),
            _ => k.while_loop(|| test, || self.act(depth + 1)),
        }
    }
}

#[test]
fn random_kernels_are_refused_at_the_author_s_line_or_else_emit_and_simulate() {
    let targets = ["sm_75", "sm_90a", "gfx942", "vulkan"].map(|name| Target::named(name).unwrap());
    let mut built = 0;
    for (seed, target) in (0..12_000).zip(targets.iter().cycle()) {
        let (k, stranger) = (Builder::new("random", target, 64), Builder::new("stranger", target, 64));
        let far = (0..200).fold(stranger.thread(), |value, _| value * value);
        let mut values = vec![far, k.tensor(0), k.shared("tile", 256, 16), k.thread().lt(5)];
        values.extend(TYPES[1..].iter().map(|&ty| k.thread().to(ty)));
        let mut author = Author { k: &k, random: Random::new(seed), values };
        (0..=seed / 4 % 2).for_each(|_| author.act(0));
        let launch = match k.finish(8) {
            Ok(launch) => launch,
            Err(error) => {
                assert!(error.to_string().starts_with(file!()), "seed {seed}: {error}");
                continue;
            }
        };
        built += 1;
        assert!(!emit::emit(&launch.kernel, target).unwrap().is_empty(), "seed {seed}");
        let (program, mut memory) = (Program { launches: vec![launch], scratch_bytes: 0 }, Memory::default());
        let buffers = [memory.allocate(256).unwrap()];
        let setup = Setup { step_limit: 2000, counts_traffic: true, ..Setup::new(&buffers, &[]) };
        sim::run(&program, target, &mut memory, &setup).unwrap();
    }
    assert!(built > 500, "only {built} kernels were built");
}
