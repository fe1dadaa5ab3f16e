//! A socket's keyword arguments.

use farlane_mq::{Key, Keypair, Options, Security};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::calls::{raise, seconds};

pub fn apply(options: &mut Options, settings: &Bound<PyDict>) -> PyResult<()> {
    let (mut secret, mut server) = (None, None);
    for (name, value) in settings {
        let time = || value.extract::<Option<f64>>()?.map(|it| seconds(Some(it))).transpose();
        let key = || value.extract::<&str>()?.parse::<Key>().map_err(raise);
        macro_rules! choose {
            (plain: $($plain:ident)+; times: $($time:ident)+) => {
                match name.extract()? {
                    $(stringify!($plain) => options.$plain = value.extract()?,)+
                    $(stringify!($time) => options.$time = time()?,)+
                    "curve_secret" => secret = Some(Keypair::from_secret(key()?)),
                    "curve_server" => server = Some(key()?),
                    _ => return Err(PyTypeError::new_err(format!(
                        "a socket has no setting {name:?}; it has {}, curve_secret and curve_server",
                        [$(stringify!($plain),)+ $(stringify!($time)),+].join(", ")
                    ))),
                }
            };
        }
        choose! {
            plain: identity send_mark receive_mark send_bytes receive_bytes max_part conflate mandatory
                handover probe relaxed correlate no_drop immediate moves;
            times: linger reconnect heartbeat heartbeat_timeout
        }
    }
    options.security = match (secret, server) {
        (Some(keys), Some(server)) => Security::CurveClient { keys, server },
        (None, Some(server)) => Security::CurveClient { keys: Keypair::generate(), server },
        (Some(keys), None) => Security::CurveServer(keys),
        (None, None) => Security::Null,
    };
    Ok(())
}

/// A new public key and its secret, for a socket's `curve_server` and `curve_secret`.
#[pyfunction]
pub fn curve_keypair() -> (String, String) {
    let Keypair { public, secret } = Keypair::generate();
    (public.to_string(), secret.to_string())
}
