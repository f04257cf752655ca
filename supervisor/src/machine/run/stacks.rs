//! Collecting the processes' stacks, when the user asks for them or when the job hangs.

use std::time::Duration;

use super::{Pending, Run};
use crate::machine::{Time, World};
use crate::model::{AgentId, Event, Outcome, ProcessName, stacks};
use crate::protocol::ToAgent;

const STACKS_TIMEOUT: Duration = Duration::from_secs(20);

pub struct StackRequest {
    pub pending: Pending,
    pub deadline: Time,
    /// Each stack, after its host and its process.
    stacks: Vec<(String, ProcessName, String)>,
    is_for_user: bool,
    is_for_hang: bool,
}

impl Run {
    pub fn request_stacks(&mut self, world: &mut World) {
        self.open_stack_request(world).is_for_user = true;
    }

    fn open_stack_request(&mut self, world: &mut World) -> &mut StackRequest {
        self.stack_request.get_or_insert_with(|| {
            world.send(&self.agents, &ToAgent::GetStacks);
            StackRequest {
                pending: self.busy.clone(),
                deadline: world.now + STACKS_TIMEOUT,
                stacks: Vec::new(),
                is_for_user: false,
                is_for_hang: false,
            }
        })
    }

    pub(super) fn on_stacks(
        &mut self,
        agent: AgentId,
        stacks: Vec<(ProcessName, String)>,
        world: &World,
    ) {
        if let Some(request) = &mut self.stack_request
            && request.pending.remove(&agent)
        {
            let host = world.pool[world.pool.host_of(agent)].name();
            let stacks =
                stacks.into_iter().map(|(process, stack)| (host.to_owned(), process, stack));
            request.stacks.extend(stacks);
        }
    }

    /// Collects the evidence on a job that has hung, and then stops it.
    pub(super) fn on_hang(&mut self, world: &mut World) {
        self.open_stack_request(world).is_for_hang = true;
    }

    pub(super) fn advance_stack_request(&mut self, world: &mut World) {
        let now = world.now;
        if self.stack_request.as_ref().is_some_and(|it| it.pending.is_empty() || now >= it.deadline)
        {
            self.close_stack_request(world);
        }
    }

    /// Uses the stacks that have arrived so far.
    pub(super) fn close_stack_request(&mut self, world: &mut World) {
        let Some(request) = self.stack_request.take() else { return };
        let groups = stacks::group(request.stacks);
        if request.is_for_user {
            world.publish(Event::Stacks(groups.clone()));
        }
        if request.is_for_hang && !self.is_stopping() {
            self.evidence.attempt.stacks = groups;
            self.stop(Outcome::Hung, 124, world);
        }
    }
}
