//! A kernel as a flat list of steps, with its values packed into as few registers as their lifetimes allow.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use crate::ir::{Block, FragmentType, Instruction, Op, ValueId};
use crate::{Atom, Kernel, Role};

/// What a step does. Each warp has a mask of running lanes and a stack of masks; targets are indices of steps.
#[derive(Clone, Copy)]
pub(super) enum Action {
    /// The instruction's own operation, which holds no blocks.
    Run,
    /// Saves the mask, until the matching `Leave`.
    Enter,
    Leave,
    /// Stops the lanes where the condition fails, and jumps if none is left.
    Keep {
        condition: ValueId,
        exit: usize,
    },
    /// Runs the saved lanes that are not running now, and jumps if there are none.
    Flip {
        exit: usize,
    },
    Start {
        index: ValueId,
        start: ValueId,
    },
    /// `Keep` for `index < end`.
    KeepBelow {
        index: ValueId,
        end: ValueId,
        exit: usize,
    },
    Advance {
        index: ValueId,
        step: ValueId,
    },
    Repeat {
        top: usize,
    },
}

pub(super) struct Step<'k> {
    pub action: Action,
    pub instruction: &'k Instruction,
    pub role: Option<&'static str>,
}

/// The index, row by row, of the element of an operand in each thread's slot 0, then in each one's slot 1, and so on.
pub(super) type Elements = Rc<[u32]>;

pub(super) struct Code<'k> {
    pub kernel: &'k Kernel,
    pub steps: Vec<Step<'k>>,
    /// The register of each value. The variables' are the first ones, in order.
    pub registers: Vec<u32>,
    /// Whether any step reads each value.
    pub is_used: Vec<bool>,
    /// The step that defines each value. Constants have none.
    pub defined: Vec<Option<usize>>,
    /// The registers of each fragment.
    pub fragments: Vec<Range<usize>>,
    /// For each fragment, who holds which element of each of its atom's operands.
    pub elements: Vec<[Elements; 3]>,
    register_count: usize,
}

impl<'k> Code<'k> {
    pub(super) fn new(kernel: &'k Kernel) -> Self {
        let values = kernel.values.len();
        let mut flat = Flattener {
            steps: Vec::new(),
            defined: vec![None; values],
            last_use: vec![None; values],
            loops: Vec::new(),
        };
        flat.block(&kernel.body, None);

        let mut count = kernel.variables.len();
        let mut known: HashMap<&Atom, [Elements; 3]> = HashMap::new();
        let (mut fragments, mut elements) = (Vec::new(), Vec::new());
        for FragmentType { atom, role } in &kernel.fragments {
            let roles = [Role::A, Role::B, Role::Accumulator];
            let operands = known.entry(atom).or_insert_with(|| roles.map(|role| elements_of(atom, role)));
            let slots = operands[*role as usize].len().div_ceil(atom.threads as usize);
            fragments.push(count..count + slots);
            elements.push(operands.clone());
            count += slots;
        }
        let registers = flat.allocate(&mut count);
        let is_used = flat.last_use.iter().map(Option::is_some).collect();
        Self {
            kernel,
            steps: flat.steps,
            registers,
            is_used,
            defined: flat.defined,
            fragments,
            elements,
            register_count: count,
        }
    }

    /// A warp's registers, each for all lanes in turn, with the constants in theirs.
    pub(super) fn register_file(&self) -> Vec<Cell<u64>> {
        let lanes = self.kernel.warp_size as usize;
        let mut file = vec![Cell::new(0); self.register_count * lanes];
        for (value, info) in self.kernel.values.iter().enumerate() {
            if let Some(bits) = info.constant.filter(|_| self.is_used[value]) {
                file[self.registers[value] as usize * lanes..][..lanes].fill(Cell::new(bits));
            }
        }
        file
    }
}

/// An opaque operand's elements are dealt to the threads in turn.
fn elements_of(atom: &Atom, role: Role) -> Elements {
    let [rows, columns] = atom.extent(role);
    let Some(layout) = atom.layout(role) else { return (0..rows * columns).collect() };
    let index = |[row, column]: [u32; 2]| row * columns + column;
    let origins: Vec<_> = (0..atom.threads).map(|thread| index(layout.origin(thread))).collect();
    let offsets = (0..layout.slot_count()).map(|slot| index(layout.offset(slot)));
    offsets.flat_map(|offset| origins.iter().map(move |origin| origin + offset)).collect()
}

struct Flattener<'k> {
    steps: Vec<Step<'k>>,
    defined: Vec<Option<usize>>,
    last_use: Vec<Option<usize>>,
    /// The first step of each open loop, with the values from outside it that it reads.
    loops: Vec<(usize, Vec<ValueId>)>,
}

impl<'k> Flattener<'k> {
    fn block(&mut self, block: &'k Block, outer_role: Option<&'static str>) {
        let role = block.role.or(outer_role);
        for instruction in &block.instructions {
            let push = |this: &mut Self, action, reads: &[ValueId]| {
                reads.iter().for_each(|&value| this.read(value));
                this.steps.push(Step { action, instruction, role });
                this.steps.len() - 1
            };
            let has_blocks = instruction.op.blocks().next().is_some();
            if has_blocks {
                push(self, Action::Enter, &[]);
            }
            match instruction.op {
                Op::If { condition, ref then, ref otherwise } => {
                    let keep = push(self, Action::Keep { condition, exit: 0 }, &[condition]);
                    self.block(then, role);
                    self.land(keep);
                    let flip = push(self, Action::Flip { exit: 0 }, &[]);
                    self.block(otherwise, role);
                    self.land(flip);
                }
                Op::For { index, start, end, step, ref body } => {
                    self.defined[index.index()] = Some(push(self, Action::Start { index, start }, &[start]));
                    self.loops.push((self.steps.len(), Vec::new()));
                    let top = push(self, Action::KeepBelow { index, end, exit: 0 }, &[index, end]);
                    self.block(body, role);
                    push(self, Action::Advance { index, step }, &[index, step]);
                    push(self, Action::Repeat { top }, &[]);
                    self.close_loop(top);
                }
                Op::While { ref test, condition, ref body } => {
                    let top = self.steps.len();
                    self.loops.push((top, Vec::new()));
                    self.block(test, role);
                    let keep = push(self, Action::Keep { condition, exit: 0 }, &[condition]);
                    self.block(body, role);
                    push(self, Action::Repeat { top }, &[]);
                    self.close_loop(keep);
                }
                ref op => {
                    op.for_each_operand(|value| self.read(value));
                    let step = push(self, Action::Run, &[]);
                    instruction.results.iter().for_each(|result| self.defined[result.index()] = Some(step));
                }
            }
            if has_blocks {
                push(self, Action::Leave, &[]);
            }
        }
    }

    /// Notes that the next step reads a value. If loops have begun since its definition, it must outlive them all.
    fn read(&mut self, value: ValueId) {
        self.last_use[value.index()] = Some(self.steps.len());
        let defined = self.defined[value.index()];
        if let Some((_, carried)) = self.loops.iter_mut().find(|(top, _)| defined < Some(*top)) {
            carried.push(value);
        }
    }

    /// Points an earlier step's jump at the next step.
    fn land(&mut self, jump: usize) {
        let next = self.steps.len();
        if let Action::Keep { exit, .. } | Action::Flip { exit } | Action::KeepBelow { exit, .. } =
            &mut self.steps[jump].action
        {
            *exit = next;
        }
    }

    fn close_loop(&mut self, exit: usize) {
        self.land(exit);
        for value in self.loops.pop().into_iter().flat_map(|(_, carried)| carried) {
            self.last_use[value.index()] = Some(self.steps.len() - 1);
        }
    }

    /// Gives each value a register, counting new ones on from `count`. No result shares one with its operands.
    fn allocate(&self, count: &mut usize) -> Vec<u32> {
        let mut fresh = || {
            *count += 1;
            *count as u32 - 1
        };
        let mut registers = vec![0; self.defined.len()];
        // (step, whether the value dies there, value): births sort before the same step's deaths.
        let mut events = Vec::new();
        for (value, (&defined, &last_use)) in self.defined.iter().zip(&self.last_use).enumerate() {
            match defined {
                Some(step) => events.extend([(step, false, value), (last_use.unwrap_or(step), true, value)]),
                None if last_use.is_some() => registers[value] = fresh(),
                None => {}
            }
        }
        events.sort_unstable();
        let mut free = Vec::new();
        for (_, dies, value) in events {
            if dies {
                free.push(registers[value]);
            } else {
                registers[value] = free.pop().unwrap_or_else(&mut fresh);
            }
        }
        registers
    }
}
