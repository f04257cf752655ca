//! What a signal that stops a job means, whether the head or an agent has had it.

use launch_runner_core::Error;

use super::host::{HostState, LauncherState};
use super::verdict::Cause;
use super::{Machine, Phase, Supply, World};
use crate::model::{Attempt, HostId, Outcome, Reason, Signal};
use crate::protocol::{SignalSender, ToAgent};

impl Machine {
    pub(super) fn on_agent_signal(&mut self, host: HostId, signal: Signal, sender: SignalSender) {
        let World { rules, pool, .. } = &self.world;
        // A scheduler cancels the step of a launcher that was killed, but that is a failure.
        if pool[host].launcher == LauncherState::Killed {
            return;
        }
        if matches!(&self.phase, Phase::Running(run) if run.is_effect_of_abort(signal, &self.world))
        {
            return;
        }
        let is_in_attempt = matches!(&self.phase, Phase::Running(run) if run.has(host));
        let is_replaced = rules.replaces_instances && self.world.has_restarts_left();
        let can_do_without = is_replaced
            || !is_in_attempt
            || rules.is_elastic() && pool.ready > rules.size.min_hosts;
        if rules.supply == Supply::Joining && sender != SignalSender::Scheduler && can_do_without {
            let error = Error::cluster(format!("its instance was stopped by {}", signal.name()));
            self.remove_host(host, Cause::AgentLeft, error, HostState::Excluded);
        } else {
            self.cancel(signal, sender);
        }
    }

    pub(super) fn on_own_stop_signal(&mut self, signal: Signal, sender: SignalSender) {
        if signal == Signal::Interrupt
            && std::mem::replace(&mut self.has_had_sigint, true)
            && let Phase::Running(run) = &self.phase
        {
            self.world.send(&run.agents, &ToAgent::Kill);
        }
        self.cancel(signal, sender);
    }

    pub(super) fn cancel(&mut self, signal: Signal, sender: SignalSender) {
        self.note_cancellation(signal, sender);
        if let Phase::Running(run) = &mut self.phase {
            match sender {
                SignalSender::Scheduler if self.world.rules.leave_kill_to_scheduler => {
                    run.set_kill_left_to_scheduler(true, &mut self.world);
                }
                // `scancel --signal` is followed by no kill, so the user must be able to force one.
                SignalSender::User | SignalSender::Stop => {
                    run.set_kill_left_to_scheduler(false, &mut self.world);
                }
                _ => {}
            }
        }
        if !self.hold_stop_back(signal, sender) {
            self.end_with(cancellation(signal, sender));
        }
    }
}

/// How a job ends that `sender` has stopped with `signal`.
pub(super) fn cancellation(signal: Signal, sender: SignalSender) -> Attempt {
    let reason = Some(match sender {
        SignalSender::Scheduler => Reason::Scheduler,
        SignalSender::Stop => Reason::Stop,
        SignalSender::User | SignalSender::Unknown => Reason::Signal,
    });
    let (outcome, exit_code) = (Outcome::Cancelled, signal.exit_code());
    Attempt { outcome, exit_code, reason, ..Attempt::default() }
}
