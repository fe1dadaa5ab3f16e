//! `libfarlane_pool.so`: pools for C and C++. `include/farlane/pool.h` is its interface.
//!
//! `api` has the calls, on the `pools` of this process. `allocation` is the program's `malloc`,
//! which asks `scope` for a pool. `compiled` has what code from `farlane cc` calls, and `symbols`
//! keeps a pool from a program that lacks the code it points at.

mod allocation;
mod api;
mod compiled;
mod exceptions;
mod failure;
mod loaded;
mod pools;
mod scope;
mod symbols;
mod vtables;
