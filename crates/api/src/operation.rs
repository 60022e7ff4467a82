//! The list of operations.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::*;

/// A request, tied to its reply.
pub trait Operation: Into<Request> + Serialize + DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;
    type Reply: Serialize + DeserializeOwned + JsonSchema + Send + 'static;
}

/// An operation's name and schemas.
#[derive(Clone, Debug, Serialize)]
pub struct Description {
    pub name: &'static str,
    pub request: Schema,
    pub reply: Schema,
}

macro_rules! operations {
    ($($name:literal: $request:ident -> $reply:ty,)*) => {
        /// Any operation.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(tag = "op", content = "args")]
        #[allow(clippy::large_enum_variant, reason = "there is one for each call")]
        pub enum Request {
            $(#[serde(rename = $name)] $request($request),)*
        }

        $(
            impl Operation for $request {
                const NAME: &'static str = $name;
                type Reply = $reply;
            }

            impl From<$request> for Request {
                fn from(request: $request) -> Request {
                    Request::$request(request)
                }
            }
        )*

        /// Describes every operation. The definitions that the schemas refer to are left in `schemas`.
        pub fn describe(schemas: &mut SchemaGenerator) -> Vec<Description> {
            vec![$(Description {
                name: $name,
                request: schemas.subschema_for::<$request>(),
                reply: schemas.subschema_for::<$reply>(),
            },)*]
        }
    };
}

operations! {
    "run": Run -> ExecResult,
    "create": Create -> SandboxInfo,
    "ls": List -> Sandboxes,
    "inspect": Inspect -> SandboxInfo,
    "start": Start -> SandboxInfo,
    "stop": Stop -> SandboxInfo,
    "kill": Kill -> SandboxInfo,
    "restart": Restart -> SandboxInfo,
    "pause": Pause -> SandboxInfo,
    "resume": Resume -> SandboxInfo,
    "suspend": Suspend -> SandboxInfo,
    "update": Update -> SandboxInfo,
    "wait": Wait -> Waited,
    "rm": Remove -> Done,
    "supervise": Supervise -> Supervised,
    "hold": Hold -> Done,
    "detach": Detach -> Done,
    "upgrade": Upgrade -> Upgraded,
    "stats": Stats -> Usage,
    "logs": Logs -> Done,
    "events": Events -> Done,

    "exec": Exec -> ExecResult,
    "jobs": Jobs -> JobList,
    "attach": Attach -> ExecResult,
    "signal": SendSignal -> Done,
    "input": SendInput -> Done,
    "ack": Acknowledge -> Done,

    "fs.read": ReadFile -> Done,
    "fs.write": WriteFile -> Written,
    "fs.stat": StatFile -> FileInfo,
    "fs.ls": ListFiles -> FileList,
    "fs.mkdir": MakeDir -> Recorded,
    "fs.mv": MoveFile -> Recorded,
    "fs.rm": RemoveFile -> Recorded,
    "fs.patch": PatchFile -> Recorded,
    "fs.set": SetAttributes -> Recorded,
    "fs.ln": MakeLink -> Recorded,
    "fs.group": GroupChanges -> Recorded,
    "fs.account": FindAccount -> Account,
    "fs.glob": Glob -> FileList,
    "fs.grep": Grep -> Matches,
    "fs.watch": Watch -> Done,
    "fs.download": Download -> Done,
    "fs.upload": Upload -> Recorded,

    "import": Import -> Imported,
    "sync": SyncFiles -> Synced,
    "apply.ls": ListUnapplied -> Unapplied,
    "apply.read": ReadTree -> Done,
    "apply.mark": MarkApplied -> Done,
    "cache.get": Recall -> Recalled,
    "cache.put": Remember -> Done,

    "log": Log -> Nodes,
    "show": Show -> Shown,
    "cat": Cat -> Done,
    "tree": Tree -> FileList,
    "diff": Diff -> Changes,
    "undo": Undo -> Moved,
    "redo": Redo -> Moved,
    "checkout": Checkout -> Moved,
    "restore": Restore -> Moved,
    "revert": Revert -> Moved,
    "merge": Merge -> Moved,
    "snapshot": Snapshot -> Node,
    "tag": Tag -> TagInfo,
    "tag.ls": ListTags -> Tags,
    "tag.rm": DeleteTag -> Done,
    "drop": DeleteNode -> Done,
    "fork": Fork -> Sandboxes,
    "tournament": Tournament -> TournamentResult,
    "bisect": Bisect -> Bisected,
    "commit": Commit -> ImageInfo,
    "export": Export -> Done,
    "bundle.create": BundleCreate -> BundleInfo,
    "bundle.load": BundleLoad -> BundleInfo,
    "push": Push -> BundleInfo,
    "fetch": Fetch -> BundleInfo,

    "connect": Connect -> Done,
    "port": ListPorts -> Ports,
    "egress": Egress -> Done,
    "egress.allowlist": EgressAllowlist -> Rules,
    "network.create": NetworkCreate -> NetworkInfo,
    "network.ls": NetworkList -> Networks,
    "network.rm": NetworkRemove -> Done,
    "network.reset": ResetConnections -> Done,
    "quarantine": Quarantine -> SandboxInfo,
    "quarantine.release": QuarantineRelease -> SandboxInfo,

    "image.pull": ImagePull -> ImageInfo,
    "image.load": ImageLoad -> Images,
    "image.ls": ImageList -> Images,
    "image.inspect": ImageInspect -> ImageInfo,
    "image.tag": ImageTag -> ImageInfo,
    "image.rm": ImageRemove -> Done,
    "image.prune": ImagePrune -> Pruned,
    "image.save": ImageSave -> ImageInfo,
    "image.push": ImagePush -> ImageInfo,
    "build.from": BuildFrom -> BuildBase,
    "build.copy": BuildCopy -> BuildStep,
    "build.image": BuildImage -> ImageInfo,
    "login": Login -> LoggedIn,
    "logout": Logout -> Done,
    "kernel.install": KernelInstall -> KernelInfo,
    "kernel.ls": KernelList -> Kernels,
    "kernel.verify": KernelVerify -> Kernels,

    "volume.create": VolumeCreate -> VolumeInfo,
    "volume.ls": VolumeList -> Volumes,
    "volume.inspect": VolumeInspect -> VolumeInfo,
    "volume.rm": VolumeRemove -> Done,
    "model.pull": ModelPull -> ModelInfo,
    "model.ls": ModelList -> Models,
    "model.rm": ModelRemove -> Done,
    "model.prune": ModelPrune -> Pruned,

    "cloud.build": CloudBuild -> CloudImage,
    "cloud.ls": CloudList -> CloudInventory,
    "cloud.suspend": CloudSuspend -> Microvm,
    "cloud.resume": CloudResume -> Microvm,
    "cloud.terminate": CloudTerminate -> Microvm,
    "cloud.keep": CloudKeep -> Done,
    "cloud.clean": CloudClean -> CloudCleaned,
    "cost.estimate": EstimateCost -> Bill,
    "cost.report": ReportCost -> Bill,

    "doctor": Doctor -> Checks,
    "gc": Gc -> Collected,
    "fsck": Fsck -> Checked,
    "df": Df -> Space,
}
