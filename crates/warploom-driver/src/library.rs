//! C libraries that are opened at run time, so that building needs no toolkit and running needs no driver.

/// Declares a table of a library's functions, with `unsafe fn load(names) -> Result<Self, String>`. That opens the
/// first of the names that exists and finds every function at once, so that no later call can lack its symbol.
macro_rules! functions {
    ($(#[$doc:meta])* struct $table:ident; $(fn $name:ident($($argument:ident: $ty:ty),* $(,)?) -> $result:ty;)*) => {
        $(#[$doc])*
        #[allow(non_snake_case, clippy::type_complexity)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "system" fn($($argument: $ty),*) -> $result,)*
        }

        impl $table {
            /// # Safety
            ///
            /// A library of such a name has these functions with these signatures, or lacks them.
            unsafe fn load(names: &[&str]) -> std::result::Result<Self, String> {
                // SAFETY: passed on to the caller.
                let library = names.iter().find_map(|&name| unsafe { libloading::Library::new(name) }.ok());
                let library = library.ok_or_else(|| format!("{} cannot be loaded", names.join(" or ")))?;
                // Drivers start threads of their own, so a library is never closed.
                let library = std::mem::ManuallyDrop::new(library);
                Ok(Self {
                    // SAFETY: passed on to the caller.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| format!("it is too old to have {}", stringify!($name)))?,)*
                })
            }
        }
    };
}

pub(crate) use functions;
