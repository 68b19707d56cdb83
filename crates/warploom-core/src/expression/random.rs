//! Seeded expressions, for the property tests of every back end.

use crate::random::Random;

/// What a random expression may be made of.
#[derive(Clone, Copy, Debug)]
pub struct Vocabulary<'a> {
    /// Text for the sums, such as `acc`, or `gate` and `up`.
    pub sums: &'a [&'a str],
    /// Text for other values: the names of tensors and scalars, and tensors' elements by index.
    pub names: &'a [&'a str],
    /// The distances of partners, of which there are at most two.
    pub distances: &'a [u32],
    /// Whether it keeps to what leaves an integer product in integers, which allows `//` and `%`.
    pub integers: bool,
}

impl Vocabulary<'_> {
    /// The text of an element-wise expression of the sums, with operations nested up to `depth` deep.
    pub fn expression(&self, random: &mut Random, depth: u32) -> String {
        if depth == 0 {
            return random.pick(self.sums).into();
        }
        let x = self.expression(random, depth - 1);
        let [y, z] = [(); 2].map(|()| self.operand(random, depth - 1));
        let x = match self.distances.is_empty() || random.below(2) == 0 {
            true => x,
            false => {
                format!("(partner({x} + {z}, {}) - {})", random.pick(self.distances), random.pick(self.sums))
            }
        };
        let [x, y] = if random.below(3) == 0 { [y, x] } else { [x, y] };
        let comparison = random.pick(&["<", "<=", ">", ">=", "==", "!="]);
        match (random.below(12), self.integers) {
            (0..4, _) => format!("({x} {} {y})", random.pick(&["+", "-", "*"])),
            (4, _) => format!("{}({x}, {y})", random.pick(&["min", "max"])),
            (5, _) => format!("where({z} {comparison} {}, {x}, {y})", self.operand(random, 0)),
            (6, _) => format!("({x} + (not {y} {comparison} 1 {} {z}))", random.pick(&["and", "or"])),
            (7, _) => {
                format!("({}({x}) + {y})", random.pick(&["-", "abs", "relu", "i8", "u8", "i32", "u32"]))
            }
            (_, true) => format!("({x} {} {y})", random.pick(&["//", "%", "+"])),
            (8, _) => format!("({x} / (abs({y}) + 0.5))"),
            (9, _) => format!("({}(abs({x}) + 0.25) - {y})", random.pick(&["log", "sqrt"])),
            (10, _) => {
                format!("({}({x}) * {y})", random.pick(&["f16", "bf16", "e4m3", "e5m2", "f32", "f64"]))
            }
            _ => {
                let activation =
                    random.pick(&["relu", "tanh", "sigmoid", "silu", "gelu", "gelu", "gelu_tanh"]);
                let slope = format!("{activation}_slope");
                let function =
                    random.pick(&["exp", "erf", activation, activation, activation, &slope, &slope]);
                format!("({function}(clamp({x} / 8, -6, 6)) {} {y})", random.pick(&["+", "*"]))
            }
        }
    }

    fn operand(&self, random: &mut Random, depth: u32) -> String {
        match random.below(8) {
            0..3 if !self.names.is_empty() => random.pick(self.names).into(),
            3 if !self.integers => random.pick(&["0.5", "-1.25", "0.3"]).into(),
            4 => random
                .pick(&["row", "column", "batch", "((column - 2 * row) // 3)", "((row - 9) % -4)"])
                .into(),
            5 => random.pick(&["0", "2", "-3"]).into(),
            _ => self.expression(random, depth / 2),
        }
    }
}
