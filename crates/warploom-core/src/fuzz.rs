//! Damaged copies of sound input, for the parsers' property tests.

use std::time::{Duration, Instant};

use crate::Error;
use crate::random::Random;

/// What breaks most formats.
const SPLINTERS: [&str; 16] =
    ["", "\0", "\n", "\r", " ", ",", "\"", "-", ".", "(", "[", "{", "é", "𝑥", "\u{feff}", "\u{1b}"];

/// Small numbers, which often keep the input sound, and those at which arithmetic overflows.
#[rustfmt::skip]
const NUMBERS: [u128; 20] = [
    0, 1, 2, 3, 4, 5, 8, 16, 24, 32, 64, 255, 256, 1024,
    (1 << 31) - 1, 1 << 32, 1 << 62, (1 << 63) - 1, (1 << 64) - 1, 1 << 64,
];

/// `count` seeded copies of the samples, each with up to three changes. `words` are the format's own, with spaces
/// between. With `WARPLOOM_FUZZ_SECONDS` set, the copies keep coming for that long.
pub fn damaged<S: AsRef<[u8]>>(samples: &[S], words: &str, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let seconds = std::env::var("WARPLOOM_FUZZ_SECONDS").map_or(0, |text| text.parse().expect("seconds"));
    let (end, mut random) = (Instant::now() + Duration::from_secs(seconds), Random::new(7));
    let words: Vec<_> = words.split(' ').collect();
    (0..).take_while(move |&round| round < count || Instant::now() < end).map(move |round| {
        let mut bytes = samples[round % samples.len()].as_ref().to_vec();
        (0..=random.below(3)).for_each(|_| change(&mut bytes, &words, &mut random));
        bytes
    })
}

/// [`damaged`] copies of `samples`, as text.
pub fn damaged_text<S: AsRef<[u8]>>(
    samples: &[S],
    words: &str,
    count: usize,
) -> impl Iterator<Item = String> {
    damaged(samples, words, count).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// Whether a parser took its input.
///
/// # Panics
///
/// If it refused in other than one printable line, or blamed Warploom.
#[track_caller]
pub fn is_taken<T>(outcome: &Result<T, Error>, input: impl AsRef<[u8]>) -> bool {
    if let Err(error) = outcome {
        let is_fair =
            error.kind() != crate::ErrorKind::Internal && !error.to_string().contains(char::is_control);
        assert!(is_fair, "{error:?} for {}", input.as_ref().escape_ascii());
    }
    outcome.is_ok()
}

fn change(bytes: &mut Vec<u8>, words: &[&str], random: &mut Random) {
    let [at, other] = [(); 2].map(|()| random.below(bytes.len() as u64 + 1) as usize);
    let few = at..bytes.len().min(at + random.below(4) as usize);
    let next_run = |is_in: fn(&u8) -> bool| {
        let start = at + bytes[at..].iter().take_while(|byte| !is_in(byte)).count();
        let before = bytes[..start].iter().rev().take_while(|byte| is_in(byte)).count();
        start - before..start + bytes[start..].iter().take_while(|byte| is_in(byte)).count()
    };
    let (range, new): (_, Vec<u8>) = match random.below(10) {
        0 => (few, random.pick(&SPLINTERS).into()),
        1 => (few, random.pick(words).into()),
        2 => (few.clone(), few.map(|_| random.bits() as u8).collect()),
        3 => (at..at, bytes[other..].iter().copied().take(24).collect()),
        4 => (at..at.max(other), Vec::new()),
        5 | 6 => (next_run(u8::is_ascii_alphabetic), random.pick(words).into()),
        _ => (next_run(u8::is_ascii_digit), random.pick(&NUMBERS).to_string().into()),
    };
    bytes.splice(range, new);
}
