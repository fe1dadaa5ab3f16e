//! `--bind` and `--connect`, in the order that they were given.

use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Command};
use farlane::mq::{Context, Error, Happened, Kind, Socket};

use crate::Misuse;

pub struct Endpoints(pub Vec<Endpoint>);

pub struct Endpoint {
    binds: bool,
    text: String,
}

impl clap::Args for Endpoints {
    fn augment_args(command: Command) -> Command {
        let flag = |name, help| {
            Arg::new(name).long(name).value_name("ENDPOINT").action(ArgAction::Append).help(help)
        };
        command
            .arg(flag(
                "bind",
                "Accept peers at tcp://HOST:PORT, ipc://PATH or far://...; may be repeated",
            ))
            .arg(flag("connect", "Connect there, whenever it is bound; may be repeated"))
            .group(
                ArgGroup::new("endpoints").args(["bind", "connect"]).multiple(true).required(true),
            )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Endpoints {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for flag in ["bind", "connect"] {
            let texts = matches.get_many::<String>(flag).into_iter().flatten();
            let endpoints =
                texts.map(|text| Endpoint { binds: flag == "bind", text: text.trim().into() });
            given.extend(matches.indices_of(flag).into_iter().flatten().zip(endpoints));
        }
        given.sort_by_key(|(place, _)| *place);
        Ok(Self(given.into_iter().map(|(_, endpoint)| endpoint).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|endpoints| *self = endpoints)
    }
}

/// A socket on these endpoints, which logs the peers that it cannot talk to.
pub fn open(
    context: &Context,
    kind: Kind,
    endpoints: &[Endpoint],
    linger: Option<Duration>,
) -> Result<Socket> {
    let mut socket = Socket::of_kind(context, kind)?;
    socket.configure(|options| options.linger = linger)?;
    let mut last = None;
    socket.observe(move |event| {
        if let Happened::HandshakeFailed(_) | Happened::IdentityRefused(_) = event.what
            && last.replace(event.what.clone()).as_ref() != Some(&event.what)
        {
            tracing::warn!("{event}");
        }
    })?;
    for Endpoint { binds, text } in endpoints {
        let opened =
            if *binds { socket.bind(text).map(Some) } else { socket.connect(text).map(|()| None) };
        match opened {
            Err(error @ (Error::Invalid(_) | Error::NoTransport(_))) => {
                return Err(Misuse(error.to_string()).into());
            }
            // Only this can tell the user which port or path it has.
            Ok(Some(bound)) if text.ends_with('*') || text.contains(":0") => {
                eprintln!("bound {bound}")
            }
            opened => drop(opened?),
        }
    }
    Ok(socket)
}
