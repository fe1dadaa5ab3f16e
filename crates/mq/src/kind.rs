//! The twelve kinds of socket, as values and as types.

use std::fmt;

/// What [`Socket`](crate::Socket) is parameterised by.
pub trait Role: sealed::Sealed + Send + 'static {}

/// A role that is always of one kind.
pub trait Fixed: Role {
    /// Which.
    const KIND: Kind;
}

/// A role that sends messages.
pub trait Sends: Role {}

/// A role that receives messages.
pub trait Receives: Role {}

/// A role that chooses topics.
pub trait Subscribes: Role {}

/// A role that has subscribers.
pub trait Publishes: Sends {}

/// A role that is dealt jobs, and can withdraw.
pub trait Works: Receives {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! role {
    ($(#[$doc:meta])* $role:ident: $($ability:ident),*) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $role {}
        impl sealed::Sealed for $role {}
        impl Role for $role {}
        $(impl $ability for $role {})*
    };
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident $name:literal: $($ability:ident),*;)*) => {
        /// A kind of socket, in the order of libzmq's numbers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $($(#[$doc])* $kind,)*
        }

        impl Kind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// Its name in ZeroMQ.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }

        $(
            role!($(#[$doc])* $kind: $($ability),*);
            impl Fixed for $kind {
                const KIND: Kind = Kind::$kind;
            }
        )*

        pub(crate) mod sockets {
            $($(#[$doc])* pub type $kind = crate::Socket<super::$kind>;)*
        }
    };
}

kinds! {
    /// Talks to one other PAIR.
    Pair "PAIR": Sends, Receives;
    /// Sends to every subscriber whose topic starts the message, and never waits for one.
    Pub "PUB": Sends, Publishes;
    /// Receives the messages that start with its topics.
    Sub "SUB": Receives, Subscribes;
    /// Sends a request to its peers in turn, and then receives the reply.
    Req "REQ": Sends, Receives;
    /// Receives a request, and then sends the reply.
    Rep "REP": Sends, Receives, Works;
    /// Sends to its peers in turn, and receives from all.
    Dealer "DEALER": Sends, Receives, Works;
    /// Receives from all and sends to one; a first part names the peer.
    Router "ROUTER": Sends, Receives, Works;
    /// Receives from all its peers in turn.
    Pull "PULL": Receives, Works;
    /// Sends to its peers in turn.
    Push "PUSH": Sends;
    /// A PUB that receives its subscriptions: a byte 1, or 0 to cancel, and then the topic.
    XPub "XPUB": Sends, Receives, Publishes;
    /// A SUB that sends its subscriptions as messages, and filters nothing itself.
    XSub "XSUB": Sends, Receives, Subscribes;
    /// A ROUTER whose peers speak plain TCP. A message is an identity and some bytes.
    Stream "STREAM": Sends, Receives;
}

role! {
    /// A kind that is chosen at run time. What it cannot do is an error instead of missing.
    Any: Sends, Receives, Subscribes, Publishes, Works
}

impl Kind {
    /// Whether ZMTP lets the two talk.
    pub(crate) fn suits(self, peer: Self) -> bool {
        let pairs = |one, other| {
            matches!(
                (one, other),
                (Self::Req | Self::Dealer, Self::Rep | Self::Router)
                    | (Self::Dealer, Self::Dealer)
                    | (Self::Router, Self::Router)
                    | (Self::Pub | Self::XPub, Self::Sub | Self::XSub)
                    | (Self::Push, Self::Pull)
                    | (Self::Pair, Self::Pair)
            )
        };
        pairs(self, peer) || pairs(peer, self)
    }

    #[inline]
    pub(crate) fn publishes(self) -> bool {
        matches!(self, Self::Pub | Self::XPub)
    }

    /// Whether it tells its peers a routing identity.
    pub(crate) fn has_identity(self) -> bool {
        matches!(self, Self::Req | Self::Dealer | Self::Router)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
