//! Adds instructions.

use std::ffi::c_char;

use llvm_sys::core::*;
use llvm_sys::debuginfo::LLVMInstructionGetDebugLoc;
use llvm_sys::prelude::{LLVMBuilderRef, LLVMContextRef};

use super::{Type, Value, llvm};

const NAMELESS: *const c_char = c"".as_ptr();

pub struct Builder {
    pub(super) raw: LLVMBuilderRef,
    pub(super) context: LLVMContextRef,
}

impl Builder {
    pub fn before(&self, instruction: Value) {
        llvm!(LLVMPositionBuilderBefore(self.raw, instruction.0));
    }

    /// It must not end its block.
    pub fn after(&self, instruction: Value) {
        self.before(Value(llvm!(LLVMGetNextInstruction(instruction.0))));
        llvm!(LLVMSetCurrentDebugLocation2(self.raw, LLVMInstructionGetDebugLoc(instruction.0)));
    }

    pub fn call(&self, function: Value, arguments: &[Value]) -> Value {
        let (mut raw, signature) =
            (arguments.iter().map(|it| it.0).collect::<Vec<_>>(), function.global_type().0);
        Value(llvm!(LLVMBuildCall2(
            self.raw,
            signature,
            function.0,
            raw.as_mut_ptr(),
            raw.len() as u32,
            NAMELESS
        )))
    }

    /// A program may move an undefined value about, but a check must not branch on one.
    pub fn freeze(&self, value: Value) -> Value {
        Value(llvm!(LLVMBuildFreeze(self.raw, value.0, NAMELESS)))
    }

    pub fn to_pointer(&self, word: Value) -> Value {
        Value(llvm!(LLVMBuildIntToPtr(
            self.raw,
            word.0,
            LLVMPointerTypeInContext(self.context, 0),
            NAMELESS
        )))
    }

    pub fn to_integer(&self, pointer: Value) -> Value {
        Value(llvm!(LLVMBuildPtrToInt(
            self.raw,
            pointer.0,
            LLVMInt64TypeInContext(self.context),
            NAMELESS
        )))
    }

    fn index(&self, index: u32) -> llvm_sys::prelude::LLVMValueRef {
        llvm!(LLVMConstInt(LLVMInt32TypeInContext(self.context), index.into(), 0))
    }

    /// Where a part is, of what is at `place`.
    pub fn field(&self, of: Type, place: Value, index: u32) -> Value {
        let mut indices = [self.index(0), self.index(index)];
        Value(llvm!(LLVMBuildGEP2(self.raw, of.0, place.0, indices.as_mut_ptr(), 2, NAMELESS)))
    }

    pub fn extract(&self, whole: Value, index: u32) -> Value {
        Value(match whole.of_type().is_vector() {
            true => llvm!(LLVMBuildExtractElement(self.raw, whole.0, self.index(index), NAMELESS)),
            false => llvm!(LLVMBuildExtractValue(self.raw, whole.0, index, NAMELESS)),
        })
    }

    pub fn insert(&self, whole: Value, part: Value, index: u32) -> Value {
        Value(match whole.of_type().is_vector() {
            true => llvm!(LLVMBuildInsertElement(
                self.raw,
                whole.0,
                part.0,
                self.index(index),
                NAMELESS
            )),
            false => llvm!(LLVMBuildInsertValue(self.raw, whole.0, part.0, index, NAMELESS)),
        })
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        llvm!(LLVMDisposeBuilder(self.raw));
    }
}
