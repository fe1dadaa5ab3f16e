//! Instructions, constants, variables and functions.

use std::iter::successors;
use std::ptr::NonNull;

use llvm_sys::core::*;
use llvm_sys::debuginfo::*;
use llvm_sys::prelude::LLVMValueRef;
use llvm_sys::{
    LLVMAtomicOrdering, LLVMAttributeFunctionIndex, LLVMIntPredicate, LLVMLinkage, LLVMOpcode,
};

use super::{Type, bytes, llvm};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value(pub(super) LLVMValueRef);

/// Goes through one of LLVM's linked lists.
pub(super) fn list<T>(
    first: *mut T,
    next: unsafe extern "C" fn(*mut T) -> *mut T,
) -> impl Iterator<Item = *mut T> {
    successors(NonNull::new(first), move |it| NonNull::new(llvm!(next(it.as_ptr()))))
        .map(NonNull::as_ptr)
}

fn attribute(name: &str) -> u32 {
    llvm!(LLVMGetEnumAttributeKindForName(name.as_ptr().cast(), name.len()))
}

/// Of any value.
impl Value {
    fn is(self, cast: unsafe extern "C" fn(LLVMValueRef) -> LLVMValueRef) -> bool {
        !llvm!(cast(self.0)).is_null()
    }

    pub fn name(self) -> Vec<u8> {
        bytes(|len| llvm!(LLVMGetValueName2(self.0, len)))
    }

    pub fn of_type(self) -> Type {
        Type(llvm!(LLVMTypeOf(self.0)))
    }

    /// Of an instruction or a constant expression.
    pub fn opcode(self) -> Option<LLVMOpcode> {
        if self.is(LLVMIsAInstruction) {
            return Some(llvm!(LLVMGetInstructionOpcode(self.0)));
        }
        self.is(LLVMIsAConstantExpr).then(|| llvm!(LLVMGetConstOpcode(self.0)))
    }

    pub fn operand_count(self) -> u32 {
        if self.is(LLVMIsAUser) { llvm!(LLVMGetNumOperands(self.0)) as u32 } else { 0 }
    }

    pub fn operand(self, index: u32) -> Self {
        assert!(index < self.operand_count());
        Self(llvm!(LLVMGetOperand(self.0, index)))
    }

    pub fn operands(self) -> impl Iterator<Item = Self> {
        (0..self.operand_count()).map(move |index| self.operand(index))
    }

    pub fn set_operand(self, index: u32, value: Self) {
        assert!(self.operand(index).of_type() == value.of_type());
        llvm!(LLVMSetOperand(self.0, index, value.0));
    }

    pub fn replace_operand(self, old: Self, new: Self) {
        let indices = (0..self.operand_count()).filter(|&index| self.operand(index) == old);
        indices.for_each(|index| self.set_operand(index, new));
    }

    pub fn users(self) -> Vec<Self> {
        list(llvm!(LLVMGetFirstUse(self.0)), LLVMGetNextUse)
            .map(|it| Self(llvm!(LLVMGetUser(it))))
            .collect()
    }

    pub fn is_constant(self) -> bool {
        self.is(LLVMIsAConstant)
    }

    /// Or undefined, which may as well be.
    pub fn is_null(self) -> bool {
        llvm!(LLVMIsNull(self.0) != 0 || LLVMIsUndef(self.0) != 0)
    }

    pub fn as_number(self) -> Option<u64> {
        let is_number =
            self.is(LLVMIsAConstantInt) && self.of_type().bits().is_some_and(|it| it <= 64);
        is_number.then(|| llvm!(LLVMConstIntGetZExtValue(self.0)))
    }
}

/// Of instructions.
impl Value {
    pub fn allocated_type(self) -> Type {
        assert!(self.is(LLVMIsAAllocaInst));
        Type(llvm!(LLVMGetAllocatedType(self.0)))
    }

    pub fn is_equality(self) -> bool {
        use LLVMIntPredicate::{LLVMIntEQ, LLVMIntNE};
        self.is(LLVMIsAICmpInst)
            && matches!(llvm!(LLVMGetICmpPredicate(self.0)), LLVMIntEQ | LLVMIntNE)
    }

    pub fn is_atomic(self) -> bool {
        self.is(LLVMIsAStoreInst)
            && llvm!(LLVMGetOrdering(self.0)) != LLVMAtomicOrdering::LLVMAtomicOrderingNotAtomic
    }

    /// What a call calls. Anything else gives itself.
    pub fn callee(self) -> Self {
        let is_call = self.is(LLVMIsACallInst) || self.is(LLVMIsAInvokeInst);
        if is_call { Self(llvm!(LLVMGetCalledValue(self.0))) } else { self }
    }

    /// It is empty unless a function is called by name.
    pub fn callee_name(self) -> Vec<u8> {
        if self.callee().is(LLVMIsAFunction) { self.callee().name() } else { Vec::new() }
    }

    fn metadata_kind(self, name: &str) -> u32 {
        assert!(self.is(LLVMIsAInstruction));
        let context = llvm!(LLVMGetTypeContext(self.of_type().0));
        llvm!(LLVMGetMDKindIDInContext(context, name.as_ptr().cast(), name.len() as u32))
    }

    /// The type that the source accesses, as it is known for the rules of aliasing.
    pub fn accessed_type_name(self) -> Option<Vec<u8>> {
        let part = |node: LLVMValueRef, index: usize| {
            let is_node = !node.is_null() && Self(node).is(LLVMIsAMDNode);
            let count = is_node.then(|| llvm!(LLVMGetMDNodeNumOperands(node)))?;
            let mut parts = vec![std::ptr::null_mut(); count as usize];
            llvm!(LLVMGetMDNodeOperands(node, parts.as_mut_ptr()));
            parts.get(index).copied().filter(|part| !part.is_null())
        };
        let name = part(part(llvm!(LLVMGetMetadata(self.0, self.metadata_kind("tbaa"))), 1)?, 0)?;
        Some(bytes(|len| llvm!(LLVMGetMDString(name, len))))
    }

    /// What was known of a loaded pointer does not hold of a reference.
    pub fn forget_promises(self) {
        for promise in ["dereferenceable", "dereferenceable_or_null", "align", "range"] {
            llvm!(LLVMSetMetadata(self.0, self.metadata_kind(promise), std::ptr::null_mut()));
        }
    }

    /// Its file and line, and then those of each call that it was inlined at.
    pub fn lines(self) -> Vec<(String, u32)> {
        assert!(self.is(LLVMIsAInstruction));
        let line = |at| {
            let file = NonNull::new(llvm!(LLVMDIScopeGetFile(LLVMDILocationGetScope(at))))?;
            let name = bytes(|len| llvm!(LLVMDIFileGetFilename(file.as_ptr(), len)));
            Some((String::from_utf8_lossy(&name).into(), llvm!(LLVMDILocationGetLine(at))))
        };
        list(llvm!(LLVMInstructionGetDebugLoc(self.0)), LLVMDILocationGetInlinedAt)
            .filter_map(line)
            .collect()
    }
}

/// Of functions and global variables.
impl Value {
    fn linkage(self) -> Option<LLVMLinkage> {
        self.is(LLVMIsAGlobalValue).then(|| llvm!(LLVMGetLinkage(self.0)))
    }

    pub fn set_linkage(self, linkage: LLVMLinkage) {
        assert!(self.is(LLVMIsAGlobalValue));
        llvm!(LLVMSetLinkage(self.0, linkage));
    }

    /// Whether its definition is another file's.
    pub fn is_declaration(self) -> bool {
        let is_copy = |linkage| linkage == LLVMLinkage::LLVMAvailableExternallyLinkage;
        self.linkage()
            .is_some_and(|linkage| is_copy(linkage) || llvm!(LLVMIsDeclaration(self.0)) != 0)
    }

    pub fn is_local(self) -> bool {
        matches!(
            self.linkage(),
            Some(LLVMLinkage::LLVMInternalLinkage | LLVMLinkage::LLVMPrivateLinkage)
        )
    }

    pub fn has_group(self) -> bool {
        self.is(LLVMIsAGlobalObject) && !llvm!(llvm_sys::comdat::LLVMGetComdat(self.0)).is_null()
    }

    pub fn is_thread_local(self) -> bool {
        self.is(LLVMIsAGlobalVariable) && llvm!(LLVMIsThreadLocal(self.0)) != 0
    }

    pub fn is_constant_global(self) -> bool {
        self.is(LLVMIsAGlobalVariable) && llvm!(LLVMIsGlobalConstant(self.0)) != 0
    }

    /// A variable's type, or a function's signature.
    pub fn global_type(self) -> Type {
        assert!(self.is(LLVMIsAGlobalValue));
        Type(llvm!(LLVMGlobalGetValueType(self.0)))
    }

    /// The bytes of a string literal.
    pub fn literal(self) -> Option<Vec<u8>> {
        if !self.is_constant_global() || self.linkage() != Some(LLVMLinkage::LLVMPrivateLinkage) {
            return None;
        }
        let (value, of) = (Self(llvm!(LLVMGetInitializer(self.0))), self.global_type());
        if value.is_null() && of.count() == Some(1) && of.part(0).bits() == Some(8) {
            return Some(vec![0]);
        }
        let is_string =
            value.is(LLVMIsAConstantDataSequential) && llvm!(LLVMIsConstantString(value.0)) != 0;
        is_string.then(|| bytes(|len| llvm!(LLVMGetAsString(value.0, len))))
    }

    pub fn instructions(self) -> Vec<Self> {
        assert!(self.is(LLVMIsAFunction));
        let blocks = list(llvm!(LLVMGetFirstBasicBlock(self.0)), LLVMGetNextBasicBlock);
        blocks
            .flat_map(|it| list(llvm!(LLVMGetFirstInstruction(it)), LLVMGetNextInstruction))
            .map(Self)
            .collect()
    }

    /// The parameters that point at a copy which the caller made, with its type.
    pub fn by_value(self) -> Vec<(Self, Type)> {
        assert!(self.is(LLVMIsAFunction));
        let copied = |(parameter, number)| {
            let found = NonNull::new(llvm!(LLVMGetEnumAttributeAtIndex(
                self.0,
                number,
                attribute("byval")
            )))?;
            Some((Self(parameter), Type(llvm!(LLVMGetTypeAttributeValue(found.as_ptr())))))
        };
        list(llvm!(LLVMGetFirstParam(self.0)), LLVMGetNextParam)
            .zip(1..)
            .filter_map(copied)
            .collect()
    }

    /// Of a function, or of one call.
    pub fn forget_attribute(self, name: &str) {
        if self.is(LLVMIsAFunction) {
            llvm!(LLVMRemoveEnumAttributeAtIndex(
                self.0,
                LLVMAttributeFunctionIndex,
                attribute(name)
            ));
        } else if self.is(LLVMIsACallInst) {
            llvm!(LLVMRemoveCallSiteEnumAttribute(
                self.0,
                LLVMAttributeFunctionIndex,
                attribute(name)
            ));
        }
    }
}
