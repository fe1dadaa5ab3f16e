//! Which types may be in a pool, and how a root knows its own.

use std::any::TypeId;
use std::fmt::{Display, Write};

/// A type that may be kept in a pool: a number, an array, a [`Ref`](crate::Ref), one of this
/// crate's collections, or a structure that [`stored!`](crate::stored) declares.
///
/// Nothing that points outside a pool is one:
/// ```compile_fail,E0277
/// farlane_pool::stored! { struct Cache { entries: &'static u64 } }
/// ```
/// ```compile_fail,E0277
/// farlane_pool::stored! { struct Cache { entries: *const u64 } }
/// ```
///
/// # Safety
/// Any bytes are a valid value. It has no padding, no address, and the same layout in every build.
pub unsafe trait Stored: Copy + 'static {
    /// Tells this type from all others.
    fn describe(shape: &mut Shape);
}

/// The description of a type, with all that it refers to.
#[derive(Debug, Default)]
pub struct Shape {
    text: String,
    seen: Vec<TypeId>,
}

impl Shape {
    /// Adds to the description.
    pub fn word(&mut self, word: impl Display) {
        let _ = write!(self.text, "{word} ");
    }

    /// Whether `T` is met for the first time, and so is to be described. A type may refer to itself.
    pub fn is_new<T: 'static>(&mut self) -> bool {
        let earlier = self.seen.iter().position(|&it| it == TypeId::of::<T>());
        match earlier {
            Some(index) => self.word(format_args!("#{index}")),
            None => self.seen.push(TypeId::of::<T>()),
        }
        earlier.is_none()
    }
}

/// It is never 0, which stands for no type.
pub fn shape_of<T: Stored>() -> u64 {
    let mut shape = Shape::default();
    T::describe(&mut shape);
    xxhash_rust::xxh3::xxh3_64(shape.text.as_bytes()).max(1)
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        // SAFETY: any bytes are a number.
        unsafe impl Stored for $number {
            fn describe(shape: &mut Shape) {
                shape.word(stringify!($number));
            }
        }
    )+};
}

numbers!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128, f32, f64, ());

// SAFETY: an array has no padding of its own.
unsafe impl<T: Stored, const N: usize> Stored for [T; N] {
    fn describe(shape: &mut Shape) {
        shape.word(format_args!("[{N}]"));
        T::describe(shape);
    }
}

/// Declares a structure that may be kept in a pool. It is `Copy`, and laid out as in C.
///
/// A root knows it by its name and by its fields' names and types.
/// ```
/// use farlane_pool::{Ref, Text};
///
/// farlane_pool::stored! {
///     pub struct Node {
///         pub name: Text,
///         pub next: Ref<Node>,
///     }
/// }
/// ```
/// It must have no padding, so put larger fields first, and fill the rest:
/// ```compile_fail,E0080
/// farlane_pool::stored! { struct Padded { small: u8, large: u64 } }
/// ```
#[macro_export]
macro_rules! stored {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    ) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type),+
        }

        const _: () = ::core::assert!(
            ::core::mem::size_of::<$name>() == 0 $(+ ::core::mem::size_of::<$type>())+,
            "a stored structure must have no padding; put larger fields first, and fill the rest"
        );

        // SAFETY: it is nothing but its fields, in order, and each is `Stored`.
        unsafe impl $crate::Stored for $name {
            fn describe(shape: &mut $crate::Shape) {
                if shape.is_new::<Self>() {
                    shape.word(::core::concat!(::core::stringify!($name), "{"));
                    $(
                        shape.word(::core::stringify!($field));
                        <$type as $crate::Stored>::describe(shape);
                    )+
                    shape.word("}");
                }
            }
        }
    };
}
