//! Products on every instruction set that this machine has, and on the model of AMX.

mod arbitrary;
mod case;
mod process;
mod products;
mod ranges;
