//! Brings `checks.ll` into a module, and calls what it defines.

use std::collections::HashMap;

use llvm_sys::LLVMLinkage::LLVMInternalLinkage;

use crate::ir::{Builder, Module, Value};

pub struct Checks {
    functions: HashMap<Vec<u8>, Value>,
    /// The text of each place in the source that a check was told of.
    sites: HashMap<String, Value>,
}

impl Checks {
    pub fn link(module: &Module) -> Self {
        module.link(include_str!("checks.ll"));
        let named = |it: Value| Some((it.name().strip_prefix(b"farlane.")?.to_vec(), it));
        let functions: HashMap<_, _> = module.functions().filter_map(named).collect();
        // Those that end up unused are then dropped.
        functions.values().for_each(|function| function.set_linkage(LLVMInternalLinkage));
        Self { functions, sites: HashMap::new() }
    }

    pub fn get(&self, name: &str) -> Value {
        self.functions[name.as_bytes()]
    }

    pub fn call(&self, builder: &Builder, name: &str, arguments: &[Value]) -> Value {
        builder.call(self.get(name), arguments)
    }

    pub fn site(&mut self, module: &Module, instruction: Value) -> Value {
        let text = line_of(module, instruction);
        *self.sites.entry(text).or_insert_with_key(|text| module.string(text.as_bytes()))
    }
}

/// Where an instruction is in the source. One from a system header has its caller's line if it was
/// inlined, since that is the one to change.
pub fn line_of(module: &Module, instruction: Value) -> String {
    let lines = instruction.lines();
    let own = lines.iter().find(|(file, _)| !file.starts_with("/usr/")).or(lines.first());
    own.map_or_else(|| module.source_name(), |(file, line)| format!("{file}:{line}"))
}
