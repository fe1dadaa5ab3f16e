//! Puts a check wherever a pointer meets memory or an integer.

use std::collections::{HashMap, HashSet};

use llvm_sys::LLVMOpcode::*;

use crate::checks::{Checks, line_of};
use crate::ir::{Builder, Module, Type, Value};
use crate::proofs::{self, Typed};

/// Of a structure that is passed or initialised whole, so many pointers are followed. The audit
/// finds what becomes of any more.
const FIELDS: usize = 256;

pub struct Rewriter<'a> {
    module: &'a Module,
    builder: Builder,
    checks: Checks,
    /// Whether each place is a plain variable, as found before any check used it.
    variables: HashMap<Value, bool>,
    warned: HashSet<String>,
    pub made: usize,
    pub spared: usize,
}

impl<'a> Rewriter<'a> {
    pub fn new(module: &'a Module, checks: Checks) -> Self {
        let (builder, variables, warned) = (module.builder(), HashMap::new(), HashSet::new());
        Self { module, builder, checks, variables, warned, made: 0, spared: 0 }
    }

    /// Says whether it changed anything.
    pub fn function(&mut self, function: Value) -> bool {
        let (before, instructions) = (self.made, function.instructions());
        let allocas = instructions.iter().filter(|it| it.opcode() == Some(LLVMAlloca));
        self.variables = allocas.map(|&it| (it, proofs::is_plain_variable(it))).collect();
        // What was inferred of its memory is no longer so.
        function.forget_attribute("memory");

        if let Some(&start) = instructions.iter().find(|it| it.opcode() != Some(LLVMAlloca)) {
            self.builder.before(start);
            function.by_value().into_iter().for_each(|(place, of)| self.note_fields(place, of));
        }
        for instruction in instructions {
            self.builder.before(instruction);
            match instruction.opcode() {
                Some(LLVMLoad) => self.load(instruction),
                Some(LLVMStore) => self.store(instruction),
                Some(LLVMAtomicRMW | LLVMAtomicCmpXchg) => self.exchange(instruction),
                Some(LLVMPtrToInt) => self.cast_to_integer(instruction),
                Some(LLVMIntToPtr) => self.cast_to_pointer(instruction),
                Some(LLVMCall) => self.call(instruction),
                _ => {}
            }
        }
        self.made > before
    }

    fn check(&mut self, name: &str, arguments: &[Value]) -> Value {
        self.made += 1;
        self.checks.call(&self.builder, name, arguments)
    }

    fn site(&mut self, instruction: Value) -> Value {
        self.checks.site(self.module, instruction)
    }

    fn warn(&mut self, instruction: Value, text: &str) {
        let line = format!("{}: warning: {text}", line_of(self.module, instruction));
        if self.warned.insert(line.clone()) {
            eprintln!("farlane: {line}");
        }
    }

    fn is_variable(&self, place: Value) -> bool {
        self.variables.get(&place) == Some(&true)
    }

    /// Has the users of an instruction use what `convert` makes of it.
    fn convert_result(&mut self, instruction: Value, convert: impl FnOnce(&mut Self) -> Value) {
        let users = instruction.users();
        self.builder.after(instruction);
        let converted = convert(self);
        users.into_iter().for_each(|user| user.replace_operand(instruction, converted));
    }

    /// Converts each scalar in a value that is at `place`, and gives the new value.
    fn each_scalar(
        &mut self,
        place: Value,
        mut value: Value,
        convert: &impl Fn(&mut Self, Value, Value) -> Value,
    ) -> Value {
        let Some(count) = value.of_type().count() else { return convert(self, place, value) };
        for index in 0..count {
            let (place, part) = (
                self.builder.field(value.of_type(), place, index),
                self.builder.extract(value, index),
            );
            let part = self.each_scalar(place, part, convert);
            value = self.builder.insert(value, part, index);
        }
        value
    }

    fn load(&mut self, load: Value) {
        let (place, of, typed) = (load.operand(0), load.of_type(), proofs::typed(load));
        let may_be_pointer =
            |it: Type| matches!(it.bits(), Some(64 | 128)) && typed != Typed::Number;
        // Vectors of integers are arithmetic.
        if !of.has(&Type::is_pointer) && (of.is_vector() || !of.has(&may_be_pointer)) {
            return;
        }
        let is_tested_only = load.users().into_iter().all(proofs::only_tests_for_null);
        if self.is_variable(place) || proofs::is_constant_memory(place) || is_tested_only {
            self.spared += 1;
            return;
        }
        load.forget_promises();
        self.convert_result(load, |this| {
            this.each_scalar(place, this.builder.freeze(load), &|this, place, raw| match raw
                .of_type()
                .bits()
            {
                _ if raw.of_type().is_pointer() => this.check("loaded", &[raw]),
                Some(64) if typed == Typed::Pointer => {
                    this.check("encode", &[this.builder.to_pointer(raw)])
                }
                Some(64) => this.check("number", &[place, raw]),
                Some(128) => this.check("numbers", &[place, raw]),
                _ => raw,
            })
        });
    }

    fn store(&mut self, store: Value) {
        let (value, place) = (store.operand(0), store.operand(1));
        // The optimiser copies a structure of one pointer as an integer.
        let is_disguised =
            value.of_type().bits() == Some(64) && proofs::typed(store) == Typed::Pointer;
        if value.of_type().bits() == Some(8) && value.opcode() == Some(LLVMLoad) {
            return self.copy_byte(store, place, value.operand(0));
        }
        if !is_disguised && !value.of_type().has(&Type::is_pointer) {
            return;
        }
        let is_outside = proofs::is_outside_pools(place);
        if self.is_variable(place)
            || value.is_null()
            || (is_outside && proofs::is_on_the_stack(value))
        {
            self.spared += 1;
            return;
        }
        let (site, is_atomic) = (self.site(store), store.is_atomic());
        let convert = |this: &mut Self, place, pointer: Value| match pointer.of_type().is_pointer()
        {
            true if is_atomic => this.check("stored_atomically", &[place, pointer, site]),
            true if is_outside => (this.check("note", &[place, pointer]), pointer).1,
            true => this.check("stored", &[place, pointer, site]),
            false => pointer,
        };
        let value = self.builder.freeze(value);
        let converted = if is_disguised {
            let pointer = self.check("decode", &[value]);
            let raw = convert(self, place, pointer);
            self.builder.to_integer(raw)
        } else {
            self.each_scalar(place, value, &convert)
        };
        store.set_operand(0, converted);
    }

    fn copy_byte(&mut self, store: Value, to: Value, from: Value) {
        if !proofs::is_outside_pools(to)
            && !proofs::root(from).is_constant()
            && proofs::typed(store) == Typed::Unknown
        {
            let site = self.site(store);
            self.builder.after(store);
            self.check("copied_byte", &[to, from, site]);
        }
    }

    fn exchange(&mut self, exchange: Value) {
        let (place, of) = (exchange.operand(0), exchange.operand(1).of_type());
        if of.bits() == Some(128) {
            self.check("settle", &[self.builder.field(self.module.words(2), place, 1)]);
        }
        if of.is_pointer() || matches!(of.bits(), Some(64 | 128)) {
            self.check("settle", &[place]);
        }
        if of.is_pointer() {
            let site = self.site(exchange);
            for index in 1..exchange.operand_count() {
                let raw = self.check("stored_atomically", &[place, exchange.operand(index), site]);
                exchange.set_operand(index, raw);
            }
            self.convert_result(exchange, |this| {
                this.each_scalar(
                    place,
                    exchange,
                    &|this, _, raw| match raw.of_type().is_pointer() {
                        true => this.check("loaded", &[raw]),
                        false => raw,
                    },
                )
            });
        }
    }

    fn cast_to_integer(&mut self, cast: Value) {
        let is_cast =
            |it: Value| it.opcode() == Some(LLVMPtrToInt) && it.operand(0).of_type().is_pointer();
        if !is_cast(cast) || cast.of_type().bits() != Some(64) {
            return;
        }
        let mut encoded = None;
        for user in cast.users() {
            let is_of_two = matches!(user.opcode(), Some(LLVMSub | LLVMICmp))
                && is_cast(user.operand(0))
                && is_cast(user.operand(1));
            if is_of_two && user.opcode() == Some(LLVMSub) {
                self.subtract(user);
            // `std::less` compares so, and must agree with where that became a comparison of pointers.
            } else if is_of_two
                || proofs::is_outside_pools(cast.operand(0))
                || proofs::only_sees_low_bits(user)
            {
                self.spared += 1;
            } else {
                if proofs::takes_high_bits(user) {
                    self.warn(
                        user,
                        "a pointer into a pool needs its high bits; keep tags in the low bits",
                    );
                }
                self.builder.before(cast);
                let word = *encoded.get_or_insert_with(|| {
                    self.check("encode", &[self.builder.freeze(cast.operand(0))])
                });
                user.replace_operand(cast, word);
            }
        }
    }

    fn subtract(&mut self, difference: Value) {
        let [to, from] = [0, 1].map(|index| difference.operand(index).operand(0));
        if difference.users().is_empty() {
            return;
        }
        if proofs::root(to) == proofs::root(from) {
            self.spared += 1;
            return;
        }
        self.convert_result(difference, |this| {
            this.check("distance", &[to, from].map(|it| this.builder.freeze(it)))
        });
    }

    fn cast_to_pointer(&mut self, cast: Value) {
        if cast.of_type().is_pointer() && cast.operand(0).of_type().bits() == Some(64) {
            self.convert_result(cast, |this| {
                this.check("decode", &[this.builder.freeze(cast.operand(0))])
            });
        }
    }

    fn call(&mut self, call: Value) {
        let name = call.callee_name();
        if !call.callee().is_declaration() {
            call.forget_attribute("memory");
        }
        let is_of_two_ranges = || {
            call.operand_count() > 3
                && (0..2).all(|index| call.operand(index).of_type().is_pointer())
                && call.operand(2).of_type().bits() == Some(64)
        };
        let is_intrinsic = name.starts_with(b"llvm.memcpy.") || name.starts_with(b"llvm.memmove.");
        match name.as_slice() {
            b"memcpy" | b"memmove" | b"mempcpy" | b"__memcpy_chk" | b"__memmove_chk" if is_of_two_ranges() => self.copy(call),
            _ if is_intrinsic && is_of_two_ranges() => self.copy(call),
            b"memcmp" | b"bcmp" if is_of_two_ranges() && call.of_type().bits() == Some(32) => self.compare(call),
            b"qsort" if call.callee().global_type() == self.checks.get("qsort").global_type() => {
                call.set_operand(call.operand_count() - 1, self.checks.get("qsort"));
                self.made += 1;
            }
            b"__atomic_store" | b"__atomic_exchange" | b"__atomic_compare_exchange" => self.warn(
                call,
                "libatomic moves these bytes unseen, so they must hold no pointer into a pool; for 16 bytes, use -mcx16",
            ),
            _ => {}
        }
    }

    fn copy(&mut self, call: Value) {
        let [to, from, len] = [0, 1, 2].map(|index| call.operand(index));
        let source = proofs::root(from);
        let is_plain = source.is_constant_global() && !source.global_type().has(&Type::is_pointer);
        if is_plain || len.as_number().is_some_and(|len| len < 8) {
            self.spared += 1;
            return;
        }
        if source.is_constant_global() {
            self.note_fields(source, source.global_type());
        }
        let site = self.site(call);
        self.builder.after(call);
        self.check("copied", &[to, from, len, site]);
    }

    fn compare(&mut self, call: Value) {
        let [a, b, len] = [0, 1, 2].map(|index| call.operand(index));
        self.convert_result(call, |this| this.check("compared", &[a, b, len, call]));
    }

    /// A value has come to be at `place` with no store that a check saw.
    fn note_fields(&mut self, place: Value, of: Type) {
        let (mut parts, limit) = (vec![(place, of)], self.made + FIELDS);
        while let Some((place, of)) = parts.pop().filter(|_| self.made < limit) {
            if of.is_pointer() {
                self.check("note_field", &[place]);
            }
            let indices =
                (0..of.count().unwrap_or(0)).filter(|&index| of.part(index).has(&Type::is_pointer));
            let indices = indices.take(if of.has(&Type::is_pointer) { FIELDS } else { 0 });
            parts.extend(
                indices.map(|index| (self.builder.field(of, place, index), of.part(index))),
            );
        }
    }
}
