//! The numbers in the model of the hardware. `table.rs` has their values and meanings.

use std::sync::{Arc, LazyLock};

use warploom_kernel::Target;

macro_rules! constants {
    ($architectures:tt $($name:ident $values:tt $meaning:literal)*) => {
        /// The constants of the planner's model for one architecture.
        #[derive(Clone, Debug)]
        pub struct Constants {
            $(#[doc = $meaning] pub(super) $name: f64,)*
        }

        impl Constants {
            /// The targets that have a column of their own in the table. The first column serves all others.
            pub const ARCHITECTURES: &[&str] = &$architectures;
            /// Each constant's name, its value in each column, and its meaning.
            pub const TABLE: &[(&str, &[f64], &str)] = &[$((stringify!($name), &$values, $meaning)),*];

            /// The constants that take `values` in the order of the table's rows.
            pub fn new(values: impl IntoIterator<Item = f64>) -> Arc<Self> {
                let mut values = values.into_iter();
                Arc::new(Self { $($name: values.next().expect("there is a value for each row"),)* })
            }
        }
    };
}

include!("table.rs");

impl Constants {
    /// The index of the table's column that serves `target`.
    pub fn column(target: &Target) -> usize {
        Self::ARCHITECTURES.iter().position(|name| *name == target.name).unwrap_or(0)
    }

    pub(super) fn of(target: &Target) -> Arc<Self> {
        static COLUMNS: LazyLock<Vec<Arc<Constants>>> = LazyLock::new(|| {
            let column = |index: usize| Constants::new(Constants::TABLE.iter().map(|row| row.1[index]));
            (0..Constants::ARCHITECTURES.len()).map(column).collect()
        });
        COLUMNS[Self::column(target)].clone()
    }
}
