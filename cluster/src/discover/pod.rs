//! The DNS domain of a Kubernetes pod, which no variable gives.

use launch_runner_core::env::Environment;

use crate::hostlist;
use crate::sysroot::Sysroot;

/// The domain that this pod shares with the others of its headless Service:
/// `SUBDOMAIN.NAMESPACE.svc.CLUSTER`. A pod without a `subdomain` has none.
///
/// It is taken from `hostname` under `setHostnameAsFQDN`, and otherwise from the line that the
/// kubelet writes into `/etc/hosts`. DNS is not asked, since it may not know the pod yet.
pub fn domain(hostname: &str, environment: &Environment) -> Option<String> {
    domain_in(hostname, &Sysroot::of(environment).read("etc/hosts").unwrap_or_default())
}

fn domain_in(hostname: &str, hosts_file: &str) -> Option<String> {
    let own = hostname.split('.').next()?;
    let entries = hosts_file.lines().filter_map(|line| line.split('#').next());
    let names = entries.flat_map(|entry| entry.split_whitespace().skip(1));
    std::iter::once(hostname).chain(names).find_map(|name| {
        let domain = name.strip_prefix(own)?.strip_prefix('.')?;
        let is_services = domain.split('.').nth(2) == Some("svc");
        (is_services && hostlist::check_name(name).is_ok()).then(|| domain.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOMAIN: &str = "train.ml.svc.cluster.local";

    #[test]
    fn the_domain_is_that_of_the_pods_own_entry() {
        let hosts = format!(
            "# job-1.old.ml.svc.cluster.local\r\n127.0.0.1\tlocalhost # job-1.a.b.svc.c\r\n\
             10.0.0.9 job-10.other.ml.svc.cluster.local job-1.example.org\r\n\
             fd00::7\tjob-1.{DOMAIN}\tjob-1\r\n"
        );
        assert_eq!(domain_in("job-1", &hosts).as_deref(), Some(DOMAIN));
        assert_eq!(domain_in(&format!("job-1.{DOMAIN}"), "").as_deref(), Some(DOMAIN));
    }

    #[test]
    fn a_pod_without_a_subdomain_has_none() {
        for hosts in ["", "10.0.0.7\tjob-1", "10.0.0.7 job-1.a.b.c.org", "::7 job-1.a.$(b).svc.c"] {
            assert_eq!(domain_in("job-1", hosts), None, "{hosts}");
        }
    }
}
