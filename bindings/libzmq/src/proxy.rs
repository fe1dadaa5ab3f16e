//! Proxies.

use std::ffi::c_int;

use farlane_mq::Proxy;

use crate::abi::{Errno, status};
use crate::handle::Handle;
use crate::socket::{Claim, Socket};

#[unsafe(no_mangle)]
extern "C" fn zmq_proxy_steerable(
    front: Handle<Socket>,
    back: Handle<Socket>,
    capture: Handle<Socket>,
    control: Handle<Socket>,
) -> c_int {
    status(|| {
        Errno::FAULT.unless(!front.is_null() && !back.is_null())?;
        let back = if back.address() == front.address() { Handle::NULL } else { back };
        let claim = |it: Handle<Socket>| (!it.is_null()).then(|| Claim::new(it)).transpose();
        let (mut front, mut back) = (Claim::new(front)?, claim(back)?);
        let (mut capture, mut control) = (claim(capture)?, claim(control)?);

        let mut proxy = match &mut back {
            Some(back) => Proxy::new(&mut front.socket, &mut back.socket),
            None => Proxy::echo(&mut front.socket),
        };
        if let Some(capture) = &mut capture {
            proxy = proxy.capture(&mut capture.socket);
        }
        if let Some(control) = &mut control {
            proxy = proxy.control(&mut control.socket);
        }
        Ok(proxy.run()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_proxy(
    front: Handle<Socket>,
    back: Handle<Socket>,
    capture: Handle<Socket>,
) -> c_int {
    zmq_proxy_steerable(front, back, capture, Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_device(_type: c_int, front: Handle<Socket>, back: Handle<Socket>) -> c_int {
    zmq_proxy(front, back, Handle::NULL)
}
