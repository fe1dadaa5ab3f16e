//! Which targets to ask, and in what order, for a request that names no target. It does no I/O.

use std::collections::VecDeque;

use crate::wire::control::{Request, Response};
use crate::{Error, ErrorKind, VolumeInfo};

pub(super) struct Search {
    request: Request,
    /// The targets that are left, starting with the one that is being asked.
    targets: VecDeque<usize>,
    /// For a request that makes a name: whether it is still being asked who has that name.
    probes: bool,
    volumes: Vec<VolumeInfo>,
    /// While any target cannot be reached, nobody can say that a name is free.
    unreachable: Option<Error>,
}

impl Search {
    /// A draft that will have no name starts at the `turn`th target.
    pub fn new(request: Request, count: usize, turn: usize) -> Self {
        let mut targets: VecDeque<_> = (0..count).collect();
        let probes = match &request {
            Request::Configure { name, draft: Some(_), .. } if name.is_empty() => {
                targets.rotate_left(turn % count);
                false
            }
            Request::Configure { draft, .. } => draft.is_some(),
            request => matches!(request, Request::Create { .. }),
        };
        Self {
            request,
            targets,
            probes: probes && count > 1,
            volumes: Vec::new(),
            unreachable: None,
        }
    }

    pub fn target(&self) -> usize {
        self.targets[0]
    }

    /// What to ask that target.
    pub fn question(&self) -> Request {
        match &self.request {
            Request::Configure { name, .. } | Request::Create { name, .. } if self.probes => {
                Request::Describe { name: name.clone() }
            }
            request => request.clone(),
        }
    }

    /// Takes a target's response. `None` if there is another question to ask.
    pub fn answered(&mut self, response: Response) -> Option<Response> {
        let not_found = match response {
            Response::Volumes { volumes } => {
                self.volumes.extend(volumes);
                None
            }
            Response::Failed { error } | Response::Leaving { error, .. }
                if error.kind() == ErrorKind::Unreachable =>
            {
                self.unreachable = Some(error);
                None
            }
            Response::Failed { error } if error.kind() == ErrorKind::NotFound => Some(error),
            _ if self.probes => return self.settle_on(self.target()),
            response => return Some(response),
        };
        self.targets.pop_front();
        if !self.targets.is_empty() {
            return None;
        }
        match (self.unreachable.take(), not_found) {
            (None, _) if self.probes => self.settle_on(0),
            (Some(error), _) | (None, Some(error)) => Some(Response::Failed { error }),
            (None, None) => {
                // The sort keeps the first target's volume first, which is the one that a name finds.
                self.volumes.sort_by(|a, b| a.name.cmp(&b.name));
                self.volumes.dedup_by(|a, b| a.name == b.name);
                Some(Response::Volumes { volumes: std::mem::take(&mut self.volumes) })
            }
        }
    }

    fn settle_on(&mut self, target: usize) -> Option<Response> {
        (self.targets, self.probes, self.unreachable) = ([target].into(), false, None);
        None
    }
}
