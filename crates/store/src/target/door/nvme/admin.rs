//! The commands of an admin queue.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use zerocopy::little_endian::U16;

use super::command::{Command, EVERY_NAMESPACE, GET_PROPERTY, NAMESPACE, SET_PROPERTY, Status};
use super::controller::Controller;
use super::pages::{self, MOST_EVENT_REQUESTS, NAMESPACE_NOTICES};
use crate::limits::{MAX_DOOR_QUEUES, MAX_NVME_DEPTH};
use crate::target::door::seat::{Lobby, Seat};
use crate::target::door::visitors::CHECK_EVERY;
use crate::{ErrorKind, Result};

const GET_LOG: u8 = 0x02;
const IDENTIFY: u8 = 0x06;
const ABORT: u8 = 0x08;
const SET_FEATURE: u8 = 0x09;
const GET_FEATURE: u8 = 0x0a;
const AWAIT_EVENT: u8 = 0x0c;
const KEEP_ALIVE: u8 = 0x18;

/// Properties.
const CAPABILITIES: u32 = 0x00;
const VERSION: u32 = 0x08;
const CONFIGURATION: u32 = 0x14;
const STATUS: u32 = 0x1c;

/// Features.
const WRITE_CACHE: u8 = 0x06;
const QUEUE_COUNT: u8 = 0x07;
const EVENTS: u8 = 0x0b;
const KEEP_ALIVE_TIME: u8 = 0x0f;

/// Logs.
const CHANGED_NAMESPACES: u8 = 0x04;
const DISCOVERY_LOG: u8 = 0x70;

/// The features that have one value here, which is 0: arbitration, power, temperature, error
/// recovery and write atomicity.
const FIXED_FEATURES: [u8; 5] = [0x01, 0x02, 0x04, 0x05, 0x0a];

/// How long a discovery controller lasts in silence, unless its host asks for another time.
const DISCOVERY_TIME: Duration = Duration::from_secs(120);

pub(super) enum Answer {
    Now(u64),
    /// The command's buffer has been filled.
    Data,
    AfterFlush,
    /// When there is an event.
    Later,
}

pub(super) struct Admin {
    port: SocketAddr,
    configuration: u32,
    /// In milliseconds, with 0 for never.
    keep_alive: u32,
    was_heard: bool,
    heard_at: Option<Instant>,
    events: u32,
    awaiting: Vec<U16>,
    /// The namespace as the host last saw it, and whether it has been told of a change since.
    shown: Option<(u64, bool)>,
    is_told: bool,
}

fn outline(seat: &Seat) -> (u64, bool) {
    (seat.volume.size(), seat.is_read_only())
}

impl Admin {
    pub fn new(port: SocketAddr, connect: &Command) -> Self {
        let (configuration, was_heard, heard_at, events, awaiting, shown, is_told) =
            Default::default();
        Self {
            port,
            configuration,
            keep_alive: connect.word(12),
            was_heard,
            heard_at,
            events,
            awaiting,
            shown,
            is_told,
        }
    }

    /// `data` is zeros, unless the command has brought it.
    pub fn obey(
        &mut self,
        command: &Command,
        data: &mut [u8],
        controller: &Controller,
        lobby: &Lobby,
    ) -> Result<Answer, Status> {
        self.was_heard = true;
        match (command.fabrics(), command.opcode) {
            (Some(GET_PROPERTY), _) => self.property(command, controller).map(Answer::Now),
            (Some(SET_PROPERTY), _) if command.word(11) == CONFIGURATION => {
                Ok(self.configure(command.word(12), controller))
            }
            (Some(_), _) => Err(Status::InvalidField),
            _ if !controller.is_enabled() => Err(Status::OutOfSequence),
            (_, IDENTIFY) => self.identify(command, data, controller).map(|()| Answer::Data),
            (_, GET_LOG) => self.log(command, data, controller, lobby).map(|()| Answer::Data),
            (_, GET_FEATURE) => {
                self.feature(command.word(10) as u8).map(|it| Answer::Now(it.into()))
            }
            (_, SET_FEATURE) => self.set_feature(command).map(|it| Answer::Now(it.into())),
            (_, KEEP_ALIVE) => Ok(Answer::Now(0)),
            // The command was not aborted.
            (_, ABORT) => Ok(Answer::Now(1)),
            (_, AWAIT_EVENT) if self.awaiting.len() == MOST_EVENT_REQUESTS => {
                Err(Status::TooManyEventRequests)
            }
            (_, AWAIT_EVENT) => {
                self.awaiting.push(command.id);
                Ok(Answer::Later)
            }
            _ => Err(Status::InvalidOpcode),
        }
    }

    fn is_shut_down(&self) -> bool {
        self.configuration >> 14 & 3 != 0
    }

    fn property(&self, command: &Command, controller: &Controller) -> Result<u64, Status> {
        const CONTIGUOUS: u64 = 1 << 16;
        const READY_WITHIN: u64 = 15 << 24;
        const BLOCK_COMMANDS: u64 = 1 << 37;
        match (command.word(11), command.word(10) & 7 == 1) {
            (CAPABILITIES, true) => {
                Ok((MAX_NVME_DEPTH as u64 - 1) | CONTIGUOUS | READY_WITHIN | BLOCK_COMMANDS)
            }
            (VERSION, false) => Ok(pages::VERSION.into()),
            (CONFIGURATION, false) => Ok(self.configuration.into()),
            (STATUS, false) => {
                Ok(u64::from(controller.is_enabled()) | u64::from(self.is_shut_down()) << 3)
            }
            _ => Err(Status::InvalidField),
        }
    }

    fn configure(&mut self, configuration: u32, controller: &Controller) -> Answer {
        self.configuration = configuration;
        controller.enable(configuration & 1 == 1);
        if !controller.is_enabled() {
            (self.events, self.is_told) = (0, false);
            self.awaiting.clear();
        }
        if self.is_shut_down() && controller.seat.is_some() {
            Answer::AfterFlush
        } else {
            Answer::Now(0)
        }
    }

    fn identify(
        &mut self,
        command: &Command,
        page: &mut [u8],
        controller: &Controller,
    ) -> Result<(), Status> {
        let namespace = command.namespace.get();
        match (command.word(10) as u8, &controller.seat) {
            _ if page.len() != 4096 => return Err(Status::InvalidDataLength),
            (1, _) => pages::controller(page, controller),
            (0 | 3 | 5, Some(_)) if namespace != NAMESPACE => return Err(Status::InvalidNamespace),
            (0, Some(seat)) => {
                // A later one may be a tool's, which the host's driver does not see.
                self.shown.get_or_insert(outline(seat));
                pages::namespace(page, seat);
            }
            (2, Some(_)) if namespace >= EVERY_NAMESPACE - 1 => {
                return Err(Status::InvalidNamespace);
            }
            (2, Some(_)) => page[0] = u8::from(namespace < NAMESPACE),
            (3, Some(seat)) => pages::identifiers(page, seat),
            // Hosts ask for the block command set's own limits, of which there are none.
            (5 | 6, Some(_)) if command.word(11) >> 24 == 0 => {}
            _ => return Err(Status::InvalidField),
        }
        Ok(())
    }

    fn log(
        &mut self,
        command: &Command,
        window: &mut [u8],
        controller: &Controller,
        lobby: &Lobby,
    ) -> Result<(), Status> {
        const RETAIN_EVENT: u32 = 1 << 15;
        let (words, offset) = (command.word(10) >> 16 | command.word(11) << 16, command.long(12));
        match (command.word(10) as u8, &controller.seat) {
            _ if window.len() as u64 != (u64::from(words) + 1) * 4 => {
                return Err(Status::InvalidDataLength);
            }
            _ if offset % 4 != 0 => return Err(Status::InvalidField),
            (DISCOVERY_LOG, None) => {
                let is_inside = pages::discovery(window, offset, &lobby.names(), self.port);
                return is_inside.then_some(()).ok_or(Status::InvalidField);
            }
            (CHANGED_NAMESPACES, Some(seat)) => {
                window[0] = u8::from(self.is_told && offset == 0);
                if command.word(10) & RETAIN_EVENT == 0 && std::mem::take(&mut self.is_told) {
                    self.shown = Some(outline(seat));
                }
            }
            // Errors, health and firmware, with nothing to report.
            (0x01..=0x03, Some(_)) => {}
            _ => return Err(Status::InvalidLog),
        }
        Ok(())
    }

    fn feature(&self, feature: u8) -> Result<u32, Status> {
        match feature {
            QUEUE_COUNT => Ok((MAX_DOOR_QUEUES as u32 - 1) * 0x0001_0001),
            WRITE_CACHE => Ok(1),
            EVENTS => Ok(self.events),
            KEEP_ALIVE_TIME => Ok(self.keep_alive),
            _ if FIXED_FEATURES.contains(&feature) => Ok(0),
            _ => Err(Status::InvalidField),
        }
    }

    fn set_feature(&mut self, command: &Command) -> Result<u32, Status> {
        let (feature, value) = (command.word(10) as u8, command.word(11));
        match feature {
            _ if command.word(10) >> 31 == 1 => return Err(Status::NotSaveable),
            QUEUE_COUNT if [value as u16, (value >> 16) as u16].contains(&u16::MAX) => {
                return Err(Status::InvalidField);
            }
            QUEUE_COUNT => return self.feature(feature),
            EVENTS => self.events = value,
            KEEP_ALIVE_TIME => self.keep_alive = value,
            _ if self.feature(feature)? == value => {}
            _ => return Err(Status::NotChangeable),
        }
        Ok(0)
    }

    /// Fails if the host has gone silent. Gives a command to complete, and its result, if the
    /// volume has grown or been fenced.
    pub fn check(&mut self, now: Instant, controller: &Controller) -> Result<Option<(U16, u64)>> {
        self.heard_at.take_if(|_| std::mem::take(&mut self.was_heard));
        let patience = match (self.keep_alive, &controller.seat) {
            (0, Some(_)) => Duration::MAX,
            (0, None) => DISCOVERY_TIME,
            (millis, _) => Duration::from_millis(millis.into()) + CHECK_EVERY,
        };
        if now - *self.heard_at.get_or_insert(now) > patience {
            return Err(ErrorKind::Unreachable
                .because(format_args!("it has sent no keep-alive for {patience:?}")));
        }
        const NOTICE: u64 = 2 | (CHANGED_NAMESPACES as u64) << 16;
        let has_changed =
            self.shown.is_some() && self.shown != controller.seat.as_ref().map(outline);
        let is_due = has_changed && !self.is_told && self.events & NAMESPACE_NOTICES != 0;
        let waiter = self.awaiting.pop_if(|_| is_due);
        self.is_told |= waiter.is_some();
        Ok(waiter.map(|id| (id, NOTICE)))
    }
}
