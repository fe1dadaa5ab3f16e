//! The file that is being compiled.

use std::ffi::{CStr, CString};
use std::{ptr, slice};

use llvm_sys::core::*;
use llvm_sys::prelude::{LLVMContextRef, LLVMModuleRef};
use llvm_sys::target::{LLVMABISizeOfType, LLVMGetModuleDataLayout};
use llvm_sys::{LLVMLinkage, LLVMUnnamedAddr, LLVMVisibility};

use super::value::list;
use super::{Builder, Type, Value, bytes, llvm};

pub struct Module {
    raw: LLVMModuleRef,
    context: LLVMContextRef,
}

impl Module {
    /// # Safety
    /// The module outlives all that comes from this, and nothing else changes it meanwhile.
    pub unsafe fn new(raw: LLVMModuleRef) -> Self {
        Self { raw, context: llvm!(LLVMGetModuleContext(raw)) }
    }

    pub fn source_name(&self) -> String {
        String::from_utf8_lossy(&bytes(|len| llvm!(LLVMGetSourceFileName(self.raw, len)))).into()
    }

    pub fn functions(&self) -> impl Iterator<Item = Value> + use<> {
        list(llvm!(LLVMGetFirstFunction(self.raw)), LLVMGetNextFunction).map(Value)
    }

    pub fn globals(&self) -> impl Iterator<Item = Value> + use<> {
        list(llvm!(LLVMGetFirstGlobal(self.raw)), LLVMGetNextGlobal).map(Value)
    }

    pub fn builder(&self) -> Builder {
        Builder { raw: llvm!(LLVMCreateBuilderInContext(self.context)), context: self.context }
    }

    /// Adds what some assembly defines.
    pub fn link(&self, assembly: &str) {
        let text = CString::new(assembly).expect("assembly is text");
        let (mut other, mut error) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the parser takes the buffer and the linker takes the module, each once.
        unsafe {
            let buffer = LLVMCreateMemoryBufferWithMemoryRangeCopy(
                text.as_ptr(),
                assembly.len(),
                c"checks".as_ptr(),
            );
            // The parser needs the names that clang has no use for.
            let discards = LLVMContextShouldDiscardValueNames(self.context);
            LLVMContextSetDiscardValueNames(self.context, 0);
            let failed = llvm_sys::ir_reader::LLVMParseIRInContext(
                self.context,
                buffer,
                &raw mut other,
                &raw mut error,
            );
            LLVMContextSetDiscardValueNames(self.context, discards);
            assert!(failed == 0, "farlane's pass is for LLVM 19: {:?}", CStr::from_ptr(error));
            LLVMSetTarget(other, LLVMGetTarget(self.raw));
            LLVMSetDataLayout(other, LLVMGetDataLayoutStr(self.raw));
            assert!(
                llvm_sys::linker::LLVMLinkModules2(self.raw, other) == 0,
                "the checks do not link"
            );
        }
    }

    /// Without its lines, which an unrelated change would move.
    pub fn bitcode(&self) -> Vec<u8> {
        // SAFETY: the copy and the buffer are this function's own.
        unsafe {
            let copy = LLVMCloneModule(self.raw);
            llvm_sys::debuginfo::LLVMStripModuleDebugInfo(copy);
            let buffer = llvm_sys::bit_writer::LLVMWriteBitcodeToMemoryBuffer(copy);
            let bytes =
                slice::from_raw_parts(LLVMGetBufferStart(buffer).cast(), LLVMGetBufferSize(buffer))
                    .to_vec();
            LLVMDisposeMemoryBuffer(buffer);
            LLVMDisposeModule(copy);
            bytes
        }
    }

    /// It is 0 for a function, or for what is only declared.
    pub fn size_of(&self, global: Value) -> u64 {
        let of = global.global_type().0;
        llvm!(if LLVMTypeIsSized(of) != 0 {
            LLVMABISizeOfType(LLVMGetModuleDataLayout(self.raw), of)
        } else {
            0
        })
    }

    pub fn words(&self, count: u64) -> Type {
        Type(llvm!(LLVMArrayType2(self.word(0).of_type().0, count)))
    }

    pub fn word(&self, number: u64) -> Value {
        Value(llvm!(LLVMConstInt(LLVMInt64TypeInContext(self.context), number, 0)))
    }

    pub fn null(&self) -> Value {
        Value(llvm!(LLVMConstNull(LLVMPointerTypeInContext(self.context, 0))))
    }

    /// The parts are constants.
    pub fn structure(&self, parts: &[Value]) -> Value {
        let mut raw: Vec<_> = parts.iter().map(|part| part.0).collect();
        Value(llvm!(LLVMConstStructInContext(self.context, raw.as_mut_ptr(), raw.len() as u32, 0)))
    }

    pub fn string(&self, text: &[u8]) -> Value {
        let value =
            llvm!(LLVMConstStringInContext2(self.context, text.as_ptr().cast(), text.len(), 0));
        let global = self.constant(c".farlane", Value(value));
        global.set_linkage(LLVMLinkage::LLVMPrivateLinkage);
        llvm!(LLVMSetUnnamedAddress(global.0, LLVMUnnamedAddr::LLVMGlobalUnnamedAddr));
        llvm!(LLVMSetAlignment(global.0, 1));
        global
    }

    /// Defines an array of this file's own, which is declared already. It has at least one row.
    pub fn table(&self, name: &CStr, rows: &[Value]) {
        let mut raw: Vec<_> = rows.iter().map(|row| row.0).collect();
        let array = llvm!(LLVMConstArray2(rows[0].of_type().0, raw.as_mut_ptr(), raw.len() as u64));
        let table = self.constant(c"", Value(array));
        table.set_linkage(LLVMLinkage::LLVMInternalLinkage);
        // SAFETY: no handle of the declaration is kept.
        unsafe {
            let declared = LLVMGetNamedGlobal(self.raw, name.as_ptr());
            LLVMReplaceAllUsesWith(declared, table.0);
            LLVMDeleteGlobal(declared);
            LLVMSetValueName2(table.0, name.as_ptr(), name.count_bytes());
        }
    }

    fn constant(&self, name: &CStr, value: Value) -> Value {
        let global = llvm!(LLVMAddGlobal(self.raw, value.of_type().0, name.as_ptr()));
        llvm!(LLVMSetInitializer(global, value.0));
        llvm!(LLVMSetGlobalConstant(global, 1));
        Value(global)
    }

    /// A second name for a function, which other files of the same program or library see.
    pub fn alias(&self, function: Value, name: &[u8]) -> Value {
        let name = CString::new(name).expect("a symbol has no null");
        let alias =
            llvm!(LLVMAddAlias2(self.raw, function.global_type().0, 0, function.0, name.as_ptr()));
        llvm!(LLVMSetVisibility(alias, LLVMVisibility::LLVMHiddenVisibility));
        Value(alias)
    }
}
