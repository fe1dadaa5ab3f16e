//! What can be known of a value or an access without running the program.

use llvm_sys::LLVMOpcode::*;

use crate::ir::Value;

/// A pool begins at a multiple of two to this power, so conversion leaves so many low bits alone.
const KEPT_BITS: u32 = 36;

/// What the source says that a load or a store is of.
#[derive(Clone, Copy, PartialEq)]
pub enum Typed {
    Pointer,
    Number,
    /// A union, a copy, or code that is built with no rules of aliasing.
    Unknown,
}

pub fn typed(access: Value) -> Typed {
    match access.accessed_type_name().as_deref() {
        Some(b"any pointer" | b"vtable pointer") => Typed::Pointer,
        Some(b"omnipotent char") | None => Typed::Unknown,
        Some(_) => Typed::Number,
    }
}

/// What a pointer is an offset from.
pub fn root(mut pointer: Value) -> Value {
    while pointer.opcode() == Some(LLVMGetElementPtr) {
        pointer = pointer.operand(0);
    }
    pointer
}

pub fn is_on_the_stack(pointer: Value) -> bool {
    root(pointer).opcode() == Some(LLVMAlloca)
}

pub fn is_outside_pools(pointer: Value) -> bool {
    is_on_the_stack(pointer) || root(pointer).is_constant()
}

/// A variable that is only ever loaded and stored whole, as each is at -O0. It is as a register.
pub fn is_plain_variable(place: Value) -> bool {
    let is_whole_access = |user: Value| match user.opcode() {
        Some(LLVMLoad) => user.of_type() == place.allocated_type(),
        Some(LLVMStore) => {
            user.operand(0) != place && user.operand(0).of_type() == place.allocated_type()
        }
        _ => user.callee_name().starts_with(b"llvm.lifetime."),
    };
    place.opcode() == Some(LLVMAlloca) && place.users().into_iter().all(is_whole_access)
}

/// The linker filled it in, so it has addresses.
pub fn is_constant_memory(place: Value) -> bool {
    let root = root(place);
    let is_vtable = root.opcode() == Some(LLVMLoad)
        && root.accessed_type_name().is_some_and(|name| name == b"vtable pointer");
    is_vtable || root.is_constant_global()
}

/// Null is the same in both forms.
pub fn only_tests_for_null(user: Value) -> bool {
    user.opcode() == Some(LLVMICmp) && user.is_equality() && user.operand(1).is_null()
}

/// As a test of alignment does.
pub fn only_sees_low_bits(user: Value) -> bool {
    match user.opcode() {
        Some(LLVMAnd) => user.operand(1).as_number().is_some_and(|mask| mask >> KEPT_BITS == 0),
        Some(LLVMTrunc) => user.of_type().bits().is_some_and(|bits| bits <= KEPT_BITS),
        _ => false,
    }
}

/// Whether it puts a tag of its own where a pool's is, or masks that off.
pub fn takes_high_bits(user: Value) -> bool {
    let constant = || user.operand(1).as_number();
    match user.opcode() {
        Some(LLVMAnd) => {
            constant().is_some_and(|mask| mask >> 48 != 0xffff && (mask >> 40) as u8 >= 0x7f)
        }
        Some(LLVMOr) => constant().is_some_and(|bits| bits >> 48 != 0),
        _ => false,
    }
}
