//! `farlane._native`. The package around it adds NumPy, files and asyncio.
//!
//! `calls` runs work without the GIL, on a `handle`. Memory comes in as `bytes`, through the buffer
//! protocol or `dlpack`, and goes out as `memory`. Each other module is one service.

mod bytes;
mod calls;
mod dlpack;
mod handle;
mod lock;
mod memory;
mod pool;
mod publication;
mod remote;
mod socket;
mod volume;

#[pyo3::pymodule(name = "_native", module = "farlane")]
mod native {
    #[pymodule_export]
    use crate::{
        calls::Cancellation,
        dlpack::set_type_code,
        lock::{Guard, Locks},
        memory::{Memory, allocate, bytes_of},
        pool::Pool,
        publication::Publication,
        remote::Remote,
        socket::{Socket, close_sockets, curve_keypair, poll},
        volume::{Node, Volume},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
