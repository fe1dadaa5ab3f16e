//! Pools for Rust: typed references, and collections made of them.

mod map;
mod pool;
mod reference;
mod stored;
mod text;
mod vector;

pub use map::{Entries, Key, Map};
pub use pool::Pool;
pub use reference::Ref;
pub use stored::{Shape, Stored, shape_of};
pub use text::Text;
pub use vector::Vector;

/// Makes a generic wrapper of one reference into a plain value, whatever its parameters are.
macro_rules! handle {
    ($name:ident<$($parameter:ident),+>) => {
        impl<$($parameter),+> Clone for $name<$($parameter),+> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<$($parameter),+> Copy for $name<$($parameter),+> {}

        impl<$($parameter),+> std::fmt::Debug for $name<$($parameter),+> {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                write!(f, "{}({:#x?})", stringify!($name), self.0)
            }
        }

        // SAFETY: it is one word, which is checked whenever it is followed.
        unsafe impl<$($parameter: $crate::Stored),+> $crate::Stored for $name<$($parameter),+> {
            fn describe(shape: &mut $crate::Shape) {
                shape.word(stringify!($name));
                $($parameter::describe(shape);)+
            }
        }
    };
}

use handle;
