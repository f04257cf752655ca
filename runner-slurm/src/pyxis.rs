//! pyxis, the plug-in with which `srun` starts its tasks inside a container.

use launch_runner_core::options;
use launch_runner_core::prelude::*;

pub(crate) fn uses_image(job: &Job) -> bool {
    options::given_gnu(job, &["--container-image", "--container-name"]).is_some()
        || options::text(job, "PYXIS_CONTAINER_IMAGE").is_some()
}

/// Adds the job's mounts to the user's among `arguments`, each at its own path.
pub(crate) fn add_mounts(job: &Job, arguments: &mut Vec<String>) -> Result<(), Error> {
    if job.mounts.is_empty() || !uses_image(job) {
        return Ok(());
    }
    let mut mounts = Vec::new();
    let mut lists = options::take_all(arguments, &["--container-mounts"]);
    if lists.is_empty() {
        // The option hides the variable.
        lists.extend(options::text(job, "PYXIS_CONTAINER_MOUNTS"));
    }
    mounts.extend(lists.iter().flat_map(|list| list.split(',')).map(str::to_owned));
    for path in &job.mounts {
        let Some(text) = path.to_str().filter(|text| !text.contains([',', ':'])) else {
            return Err(Error::usage(format!("pyxis cannot mount {}", path.display()))
                .hint("move it to a path with no comma or colon"));
        };
        if !mounts.iter().any(|mount| mount.split(':').nth(1) == Some(text)) {
            mounts.push(format!("{text}:{text}"));
        }
    }
    arguments.push(format!("--container-mounts={}", mounts.join(",")));
    Ok(())
}
