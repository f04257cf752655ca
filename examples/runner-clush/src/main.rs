//! The clush backend as a plug-in, which `launch --launcher clush` finds on `PATH`.

fn main() -> std::process::ExitCode {
    launch_runner_core::plugin::serve(launch_runner_clush::Clush)
}
