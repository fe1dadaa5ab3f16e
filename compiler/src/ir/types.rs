//! Types.

use llvm_sys::LLVMTypeKind::{self, *};
use llvm_sys::core::*;
use llvm_sys::prelude::LLVMTypeRef;

use super::llvm;

#[derive(Clone, Copy, PartialEq)]
pub struct Type(pub(super) LLVMTypeRef);

impl Type {
    fn kind(self) -> LLVMTypeKind {
        llvm!(LLVMGetTypeKind(self.0))
    }

    /// Into ordinary memory.
    pub fn is_pointer(self) -> bool {
        self.kind() == LLVMPointerTypeKind && llvm!(LLVMGetPointerAddressSpace(self.0)) == 0
    }

    pub fn is_vector(self) -> bool {
        self.kind() == LLVMVectorTypeKind
    }

    /// The width of an integer.
    pub fn bits(self) -> Option<u32> {
        (self.kind() == LLVMIntegerTypeKind).then(|| llvm!(LLVMGetIntTypeWidth(self.0)))
    }

    /// How many parts a structure, an array or a vector has.
    pub fn count(self) -> Option<u32> {
        match self.kind() {
            LLVMStructTypeKind => Some(llvm!(LLVMCountStructElementTypes(self.0))),
            LLVMArrayTypeKind => {
                Some(llvm!(LLVMGetArrayLength2(self.0)).try_into().unwrap_or(u32::MAX))
            }
            LLVMVectorTypeKind => Some(llvm!(LLVMGetVectorSize(self.0))),
            _ => None,
        }
    }

    pub fn part(self, index: u32) -> Self {
        assert!(self.count().is_some_and(|count| index < count));
        Self(match self.kind() {
            LLVMStructTypeKind => llvm!(LLVMStructGetTypeAtIndex(self.0, index)),
            _ => llvm!(LLVMGetElementType(self.0)),
        })
    }

    /// Whether it is such a scalar, or has one in it.
    pub fn has(self, is: &impl Fn(Self) -> bool) -> bool {
        let Some(count) = self.count() else { return is(self) };
        let unlike = if self.kind() == LLVMStructTypeKind { count } else { count.min(1) };
        (0..unlike).any(|index| self.part(index).has(is))
    }
}
