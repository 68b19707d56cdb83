//! A kernel's parameters: what its launch binds each to, and the names that emitted code and manifests show.

use std::fmt::Display;

use super::{Builder, State, Value};
use crate::ir::Expr;
use crate::{Address, Argument, Buffer, Parameter, Type};

impl Builder {
    /// A `u32` parameter that this launch binds to `number`. Unlike a constant, it is no part of the kernel's code.
    #[track_caller]
    pub fn argument(&self, number: u32) -> Value<'_> {
        self.number_parameter(Type::U32, number.into())
    }

    /// An `i64` parameter that this launch binds to `number`. Unlike a constant, it is no part of the kernel's code.
    #[track_caller]
    pub fn wide_argument(&self, number: i64) -> Value<'_> {
        self.number_parameter(Type::I64, number as u64)
    }

    /// A parameter of type `ty`, which each run binds to the caller's scalar number `index`.
    #[track_caller]
    pub fn scalar(&self, index: usize, ty: Type) -> Value<'_> {
        self.require(ty != Type::Bool, "a scalar must be a number");
        self.reused_parameter(ty, Argument::Scalar(index)).named(format_args!("scalar{index}"))
    }

    /// The global address of the launch's tensor number `index`, as an `i64`.
    #[track_caller]
    pub fn tensor(&self, index: usize) -> Value<'_> {
        let address = Argument::Address(Buffer::Bound(index).into());
        self.reused_parameter(Type::I64, address).named(format_args!("tensor{index}"))
    }

    /// Promises that no earlier kernel is still writing `buffer`, so that it may be read before waiting for them.
    #[doc(hidden)]
    pub fn promise_constant(&self, buffer: Buffer) {
        self.state.borrow_mut().constant_buffers.push(buffer);
    }

    /// A parameter that each run binds to the global `address`.
    #[doc(hidden)]
    #[track_caller]
    pub fn pointer(&self, address: impl Into<Address>) -> Value<'_> {
        self.parameter(Type::I64, Argument::Address(address.into()))
    }

    #[track_caller]
    fn parameter(&self, ty: Type, argument: Argument) -> Value<'_> {
        let index = self.declare(Parameter::Value(ty), argument);
        self.pure(ty, Expr::Parameter(index))
    }

    /// The parameter that is bound to `argument` already, or else a new one.
    #[track_caller]
    fn reused_parameter(&self, ty: Type, argument: Argument) -> Value<'_> {
        let earlier = {
            let State { kernel, arguments, .. } = &*self.state.borrow();
            kernel
                .parameters
                .iter()
                .zip(arguments)
                .position(|bound| bound == (&Parameter::Value(ty), &argument))
        };
        match earlier {
            Some(index) => self.pure(ty, Expr::Parameter(index)),
            None => self.parameter(ty, argument),
        }
    }

    /// A parameter of type `ty` that is bound to `bits`. Numbers that happen to be equal keep their own parameters
    /// while there is room, so that the kernel stays the same for other numbers.
    #[track_caller]
    fn number_parameter(&self, ty: Type, bits: u64) -> Value<'_> {
        const MOST_UNSHARED: usize = 256;
        if self.state.borrow().arguments.len() < MOST_UNSHARED {
            self.parameter(ty, Argument::Bits(bits))
        } else {
            self.reused_parameter(ty, Argument::Bits(bits))
        }
    }

    pub(super) fn declare(&self, parameter: Parameter, argument: Argument) -> usize {
        let mut state = self.state.borrow_mut();
        let index = state.arguments.len();
        state.kernel.parameters.push(parameter);
        state.kernel.parameter_names.push(format!("parameter{index}"));
        state.arguments.push(argument);
        index
    }

    /// Calls the parameter at `index` by `name`, with `_2`, `_3` and so on after it if another has that name.
    pub(super) fn name_parameter(&self, index: usize, name: impl Display) {
        let names = &mut self.state.borrow_mut().kernel.parameter_names;
        names[index].clear();
        let mut choices = [name.to_string()].into_iter().chain((2..).map(|count| format!("{name}_{count}")));
        names[index] = choices.find(|choice| !names.contains(choice)).expect("the choices never end");
    }
}

impl Value<'_> {
    /// Gives this value, after calling it `name` if it is a parameter. A name is lower-case letters, digits and
    /// underscores, and must not depend on the arguments.
    #[doc(hidden)]
    #[must_use]
    pub fn named(self, name: impl Display) -> Self {
        self.parameter().inspect(|&index| self.builder.name_parameter(index, name));
        self
    }

    /// The name of this value, which is empty unless it is a parameter.
    #[doc(hidden)]
    pub fn name(self) -> String {
        let name = |index: usize| self.builder.state.borrow().kernel.parameter_names[index].clone();
        self.parameter().map(name).unwrap_or_default()
    }

    fn parameter(self) -> Option<usize> {
        match self.builder.state.borrow().facts[self.id.index()].definition {
            Some(Expr::Parameter(index)) => Some(index),
            _ => None,
        }
    }
}
