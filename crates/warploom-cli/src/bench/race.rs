//! Timing contenders against each other.
//!
//! A GPU at its power limit drifts by more than any kernel's lead. So contenders take short turns in a shuffled
//! order, and are compared round by round.

use std::cell::Cell;

use warploom::{Device, Result};
use warploom_core::random::Random;

use super::cuda::{Graph, Interval, Stream};

/// A turn is at least this many seconds of launches, and less than twice that unless one rotation is longer.
const TURN: f64 = 1.4e-3;

/// Queues one product on the set of operands that has this index.
pub(super) type Launch<'a> = Box<dyn Fn(usize) -> Result<()> + 'a>;

/// How long each contender runs alone in each round, in seconds.
#[derive(Clone, Copy)]
pub(super) struct Regime {
    settling: f64,
    timed: f64,
}

impl Regime {
    /// One turn each. All share one clock, so this counts cycles and hides energy.
    pub(super) const INTERLEAVED: Self = Self { settling: 0.0, timed: 0.0 };
    /// Each at its own power draw, over two periods of an H100's swing.
    pub(super) const SUSTAINED: Self = Self { settling: 0.5, timed: 1.6 };

    /// About how long one round of these turns takes.
    pub(super) fn round_seconds(self, turns: &[&Turn]) -> f64 {
        turns.iter().map(|turn| turn.seconds + self.settling + self.timed).sum()
    }
}

/// A contender's turn, ready to be taken again and again.
pub(super) struct Turn<'a> {
    launches: usize,
    /// About how long it takes.
    seconds: f64,
    form: Form<'a>,
}

enum Form<'a> {
    Graph(Graph),
    /// Calls that [`Device::time`] times, and the set that the next one takes.
    Calls {
        device: &'a Device,
        launch: &'a Launch<'a>,
        sets: usize,
        next: Cell<usize>,
    },
}

/// A time that the device may still be taking.
enum Reading {
    Queued(Interval),
    Seconds(f64),
}

impl Reading {
    fn seconds(&self) -> Result<f64> {
        match self {
            Self::Queued(interval) => interval.seconds(),
            Self::Seconds(seconds) => Ok(*seconds),
        }
    }
}

impl<'a> Turn<'a> {
    /// A turn that is a graph of whole rotations through the sets. The contender has run once, so it is compiled.
    pub(super) fn graph(stream: &Stream, launch: &Launch, sets: usize) -> Result<Self> {
        Self::fitted(sets, |launches| {
            stream.capture(|| (0..launches).try_for_each(|index| launch(index % sets))).map(Form::Graph)
        })
    }

    /// A turn on a device that has no graphs.
    pub(super) fn calls(device: &'a Device, launch: &'a Launch<'a>, sets: usize) -> Result<Self> {
        Self::fitted(1, |_| Ok(Form::Calls { device, launch, sets, next: Cell::new(0) }))
    }

    /// Grows a turn by multiples of `step` launches until it is long enough.
    fn fitted(step: usize, form: impl Fn(usize) -> Result<Form<'a>>) -> Result<Self> {
        let mut launches = step;
        loop {
            let turn = Self { launches, seconds: 0.0, form: form(launches)? };
            let seconds = turn.take(1, 1)?.seconds()?.max(1e-6);
            if seconds >= 0.75 * TURN {
                return Ok(Self { seconds, ..turn });
            }
            launches =
                ((launches as f64 * TURN / seconds) as usize).next_multiple_of(step).max(launches + step);
        }
    }

    fn take(&self, untimed: usize, timed: usize) -> Result<Reading> {
        match &self.form {
            Form::Graph(graph) => {
                graph.replay(untimed)?;
                graph.time(timed).map(Reading::Queued)
            }
            Form::Calls { device, launch, sets, next } => {
                let turn =
                    || (0..self.launches).try_for_each(|_| launch(next.replace((next.get() + 1) % sets)));
                (0..untimed).try_for_each(|_| device.time(turn).map(drop))?;
                (0..timed)
                    .map(|_| Ok(device.time(turn)?.as_secs_f64()))
                    .sum::<Result<_>>()
                    .map(Reading::Seconds)
            }
        }
    }
}

/// For each contender, the seconds that one launch took in each round.
pub(super) fn race(turns: &[&Turn], rounds: usize, regime: Regime) -> Result<Vec<Vec<f64>>> {
    // Graphs follow each other without a pause. Another interface must wait for them, and then a graph needs one
    // before it to hide the time that it takes to be queued.
    let is_mixed = turns.iter().any(|turn| matches!(turn.form, Form::Calls { .. }));
    let (mut order, mut random): (Vec<_>, _) = ((0..turns.len()).collect(), Random::new(3));
    let mut readings = Vec::new();
    for _ in 0..rounds {
        (1..order.len()).for_each(|last| order.swap(last, random.below(last as u64 + 1) as usize));
        for &index in &order {
            let turn = turns[index];
            let lead_in = matches!(turn.form, Form::Graph(_)) && (is_mixed || readings.is_empty());
            let [untimed, timed] = [regime.settling, regime.timed].map(|time| (time / turn.seconds) as usize);
            let reading = turn.take(untimed.max(lead_in.into()), timed.max(1))?;
            if is_mixed {
                reading.seconds()?;
            }
            readings.push((index, reading, turn.launches * timed.max(1)));
        }
    }
    let mut times = vec![Vec::new(); turns.len()];
    for (index, reading, launches) in readings {
        times[index].push(reading.seconds()? / launches as f64);
    }
    Ok(times)
}

/// The lower quartile, the median and the upper quartile of values, of which there is at least one.
pub(super) fn quartiles(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<_> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| {
        let place = quarter * (sorted.len() - 1);
        let (below, above) = (sorted[place / 4], sorted[place.div_ceil(4)]);
        below + (above - below) * (place % 4) as f64 / 4.0
    })
}

pub(super) fn median(values: &[f64]) -> f64 {
    quartiles(values.iter().copied())[1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_interpolate_between_neighbours() {
        assert_eq!(quartiles([7.0]), [7.0; 3]);
        assert_eq!(quartiles([4.0, 1.0, 3.0, 2.0]), [1.75, 2.5, 3.25]);
        assert_eq!(quartiles([5.0, 1.0, 900.0, 2.0, 3.0]), [2.0, 3.0, 5.0]);
    }
}
