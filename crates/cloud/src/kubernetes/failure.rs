//! What the cluster says, as errors with a remedy.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::client::UpgradeConnectionError;
use marcot_api::{Code, Error};

use crate::causes;

pub const INSTALL: &str =
    "apply marcot's deploy/kubernetes there, or name another namespace in MARCOT_KUBERNETES_NAMESPACE";

/// Why a station does not run. Its code is `timeout` where nothing is wrong but that it takes time.
#[derive(Debug)]
pub struct Trouble {
    pub error: Error,
    /// Waiting will not help.
    pub is_final: bool,
}

impl Trouble {
    pub fn waiting(reason: impl Into<String>) -> Trouble {
        Trouble { error: Error::new(Code::Timeout, reason), is_final: false }
    }

    fn fatal(code: Code, message: String, hint: &str) -> Trouble {
        Trouble { error: Error::new(code, message).hint(hint), is_final: true }
    }
}

pub fn unreachable(server: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Network, format!("cannot reach the cluster at {server}: {cause}"))
        .hint("`kubectl get pods` should work with the same kubeconfig")
}

pub fn removed(name: &str) -> Error {
    Error::new(Code::Interrupted, format!("the Job of sandbox {name} ended while its Pod was starting"))
        .hint("`kubectl get events` may tell why")
}

/// Whether the object is not there, or is another of its name.
pub fn is_gone(error: &Error) -> bool {
    matches!(error.code, Code::NotFound | Code::Conflict)
}

pub fn of_request(server: &str, error: &kube::Error) -> Error {
    let (status, reason, message) = match error {
        kube::Error::Api(status) => (status.code, &*status.reason, status.message.clone()),
        kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(status)) => {
            (status.as_u16(), "", format!("pods/portforward was answered with {status}"))
        }
        kube::Error::Auth(error) => (401, "", causes(error)),
        other => return unreachable(server, causes(other)),
    };
    let error = |code| Error::new(code, format!("the cluster refused: {message}"));
    match status {
        401 => error(Code::Unauthorized).hint("log in to the cluster again, or check the kubeconfig's user"),
        403 if is_quota(&message) => of_refusal(&message).error,
        403 => error(Code::PermissionDenied)
            .hint("its operator can bind you to the Role `marcot` in that namespace"),
        404 => error(Code::NotFound),
        409 if reason == "AlreadyExists" => error(Code::AlreadyExists),
        409 => error(Code::Conflict).hint("try again"),
        413 | 429 => error(Code::LimitExceeded),
        422 => error(Code::InvalidArgument).hint("check the sandbox's limits, and marcot's PodTemplate"),
        _ => unreachable(server, message),
    }
}

/// Kubernetes gives a quota's refusal no reason of its own.
fn is_quota(message: &str) -> bool {
    message.contains("exceeded quota") || message.contains("failed quota")
}

/// The API server would not make a Pod.
pub fn of_refusal(message: &str) -> Trouble {
    let cause = message.split_once("is forbidden: ").map_or(message, |it| it.1);
    if is_quota(cause) {
        let hint = "remove some sandboxes, give other --cpus and --memory, or have the ResourceQuota raised";
        Trouble::fatal(Code::LimitExceeded, format!("the namespace's quota does not allow it: {cause}"), hint)
    } else if message.contains("is forbidden") || message.contains("denied the request") {
        let hint = "the namespace's policy must allow what marcot's PodTemplate asks for";
        Trouble::fatal(Code::PermissionDenied, format!("the cluster refuses its Pod: {cause}"), hint)
    } else {
        // The Job tries again.
        Trouble {
            error: Error::new(Code::Network, format!("its Pod was not made: {cause}")),
            is_final: false,
        }
    }
}

pub fn of_pod(pod: &Pod) -> Trouble {
    let (name, status) = (pod.name_any(), pod.status.clone().unwrap_or_default());
    let look = format!("`kubectl describe pod {name}` tells more");
    if pod.metadata.deletion_timestamp.is_some() {
        return Trouble::waiting(format!("its Pod {name} is being deleted"));
    } else if let (Some("Failed"), Some(reason)) = (status.phase.as_deref(), &status.reason) {
        let message = format!("its Pod has ended ({reason}): {}", status.message.unwrap_or_default());
        return Trouble::fatal(Code::GuestFailed, message, &look);
    }
    for container in status.init_container_statuses.iter().chain(&status.container_statuses).flatten() {
        let state = container.state.clone().unwrap_or_default();
        if let Some(end) = state.terminated.filter(|it| it.exit_code != 0) {
            let (reason, said) = (end.reason.unwrap_or_default(), end.message.unwrap_or_default());
            let message = format!("its Pod has ended ({reason}, status {}): {}", end.exit_code, said.trim());
            return Trouble::fatal(Code::GuestFailed, message, "check marcot's image and PodTemplate");
        }
        let waiting = state.waiting.unwrap_or_default();
        let said = waiting.message.unwrap_or_default();
        match waiting.reason.as_deref().unwrap_or_default() {
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
                let message = format!("the cluster cannot pull marcot's image {}: {said}", container.image);
                return Trouble::fatal(
                    Code::MissingDependency,
                    message,
                    "check the PodTemplate's image and imagePullSecrets",
                );
            }
            // A Pod can be quicker than its own Secret.
            "CreateContainerConfigError" if said.contains("\"sandbox") => {}
            "CreateContainerConfigError" | "CreateContainerError" => {
                return Trouble::fatal(
                    Code::MissingDependency,
                    format!("its Pod cannot start: {said}"),
                    INSTALL,
                );
            }
            _ => {}
        }
    }
    let unscheduled =
        status.conditions.iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    match unscheduled {
        // An autoscaler may yet bring a node.
        Some(condition) => Trouble {
            error: Error::new(
                Code::LimitExceeded,
                format!("its Pod is unschedulable: {}", condition.message.as_deref().unwrap_or_default()),
            )
            .hint("ask for less with --cpus, --memory and --disk, remove some sandboxes, or add nodes"),
            is_final: false,
        },
        None => Trouble {
            error: Error::new(Code::Timeout, format!("its Pod {name} is not ready")).hint(look),
            is_final: false,
        },
    }
}
