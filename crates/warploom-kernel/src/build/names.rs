//! The names of parameters, which emitted code and manifests show.

use std::fmt::Display;

use super::{Builder, Value};
use crate::ir::Expr;

impl Builder {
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
