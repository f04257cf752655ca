/// Runs a job on this machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Local;
