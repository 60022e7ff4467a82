//! Stations as Pods. `docs/kubernetes.md` describes the objects.
//!
//! A station's record is a Secret, and its Pod is run by a Job, which goes as soon as it has ended. Until the station
//! is lasting the Job owns the Secret and has a deadline for its start, so the cluster itself clears away what a dead
//! client leaves.

mod failure;
mod objects;
mod start;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, PodTemplate, Secret};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::config::KubeConfigOptions;
use kube::{Api, Config, Resource, ResourceExt};
use marcot_api::{Backend, Code, Error, Reporter, Result, Span};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::failure::{INSTALL, is_gone};
use self::objects::{ID, PORT, Record, SANDBOXES, object_name};
use crate::{Door, Launch, Phase, Place, Station, Terms, causes, variable};

/// The ConfigMap that names the remote.
const SETTINGS: &str = "marcot";
const PAGE: u32 = 500;
/// For one request to the API server.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Kubernetes {
    client: kube::Client,
    namespace: String,
    /// For messages.
    server: String,
    /// This process runs in the cluster, so it reaches Pods without the API server.
    is_inside: bool,
    /// How long a Pod may take to start.
    timeout: Duration,
}

impl Kubernetes {
    /// Reads the kubeconfig, or in a Pod without one its service account. It asks the cluster nothing.
    pub async fn open() -> Result<Kubernetes> {
        let context = variable("MARCOT_KUBERNETES_CONTEXT");
        let is_chosen = context.is_some() || variable("KUBECONFIG").is_some();
        let unusable = |error: &dyn std::error::Error| {
            Error::invalid(format!("cannot use the kubeconfig: {}", causes(error)))
                .hint("name it in KUBECONFIG, and a context other than its current one in MARCOT_KUBERNETES_CONTEXT")
        };
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        let (config, is_inside) = match Config::from_kubeconfig(&options).await {
            Ok(config) => (config, false),
            Err(error) => {
                (Config::incluster().ok().filter(|_| !is_chosen).ok_or_else(|| unusable(&error))?, true)
            }
        };
        let name = "MARCOT_KUBERNETES_TIMEOUT";
        let timeout = variable(name).map(|text| text.parse::<Span>()).transpose();
        let timeout =
            timeout.map_err(|error| error.context(name))?.map_or(Duration::from_secs(300), |it| it.0);
        Ok(Kubernetes {
            namespace: variable("MARCOT_KUBERNETES_NAMESPACE").unwrap_or(config.default_namespace.clone()),
            server: config.cluster_url.to_string(),
            client: config.try_into().map_err(|error| unusable(&error))?,
            is_inside,
            timeout,
        })
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    async fn ask<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        match tokio::time::timeout(PATIENCE, request).await {
            Ok(reply) => reply.map_err(|error| failure::of_request(&self.server, &error)),
            Err(_) => Err(failure::unreachable(&self.server, "it does not answer")),
        }
    }

    async fn all<K>(&self, mut which: ListParams) -> Result<Vec<K>>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + DeserializeOwned
            + std::fmt::Debug,
    {
        let (api, mut items) = (self.api::<K>(), Vec::new());
        which.limit = Some(PAGE);
        loop {
            let page = self.ask(api.list(&which)).await?;
            items.extend(page.items);
            which.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if which.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    async fn pods(&self, id: &str) -> Result<Vec<Pod>> {
        self.all(ListParams::default().labels(&format!("{ID}={id}"))).await
    }

    async fn record(&self, name: &str) -> Result<Option<Record>> {
        let secret = self.ask(self.api::<Secret>().get_opt(&object_name(name))).await?;
        secret.filter(|it| it.metadata.deletion_timestamp.is_none()).map(|it| Record::read(&it)).transpose()
    }

    /// The record of this very station.
    async fn record_of(&self, station: &Station) -> Result<Record> {
        let gone = || Error::new(Code::NotFound, format!("sandbox {} has been removed", station.name));
        self.record(&station.name).await?.filter(|record| record.id == station.id).ok_or_else(gone)
    }

    async fn job_of(&self, record: &Record) -> Result<Option<Job>> {
        let job = self.ask(self.api::<Job>().get_opt(&object_name(&record.name))).await?;
        Ok(job.filter(|job| job.labels().get(ID) == Some(&record.id)))
    }

    async fn create_job(&self, record: &Record) -> Result<Job> {
        let name = format!("marcot-{}", record.shape.backend);
        let template = self.ask(self.api::<PodTemplate>().get_opt(&name)).await?;
        let template = template.and_then(|it| it.template).ok_or_else(|| self.lacks("PodTemplate", &name))?;
        let job = objects::job(record, template, self.timeout)?;
        self.ask(self.api::<Job>().create(&PostParams::default(), &job)).await
    }

    async fn change_job(&self, job: &Job, spec: Value) -> Result<()> {
        let patch = Patch::Merge(json!({ "metadata": { "uid": job.uid() }, "spec": spec }));
        self.ask(self.api::<Job>().patch(&job.name_any(), &PatchParams::default(), &patch)).await.map(drop)
    }

    /// Leaves alone a later object of the same name.
    async fn delete<K>(&self, name: &str, uid: Option<String>) -> Result<()>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + DeserializeOwned
            + std::fmt::Debug,
    {
        let how = DeleteParams::background().preconditions(Preconditions { uid, resource_version: None });
        let deleted = self.ask(self.api::<K>().delete(&object_name(name), &how)).await;
        deleted.map(drop).or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
    }

    fn lacks(&self, kind: &str, name: &str) -> Error {
        let message = format!("the namespace {} has no {kind} {name} that marcot can use", self.namespace);
        Error::new(Code::MissingDependency, message).hint(INSTALL)
    }
}

#[async_trait]
impl Place for Kubernetes {
    async fn terms(&self) -> Result<Terms> {
        let settings = self.ask(self.api::<ConfigMap>().get_opt(SETTINGS)).await?;
        let remote = settings.and_then(|it| it.data?.remove("remote")).filter(|it| !it.is_empty());
        let remote = remote.ok_or_else(|| self.lacks("ConfigMap", SETTINGS))?;
        Ok(Terms { remote, backend: Backend::default(), confines: true, suspends: false })
    }

    async fn launch(&self, launch: Launch, report: &Reporter) -> Result<Station> {
        let mut record = Record::new(launch);
        let taken = |error: Error| match error.code {
            Code::AlreadyExists => {
                Error::new(error.code, format!("there already is a sandbox named {}", record.name))
                    .hint("choose another name; one that was just removed is free in a moment")
            }
            _ => error,
        };
        let job = self.create_job(&record).await.map_err(taken)?;
        let (secrets, secret) = (self.api::<Secret>(), objects::secret(&record, &job)?);
        let started = match self.ask(secrets.create(&PostParams::default(), &secret)).await.map_err(taken) {
            Ok(secret) => {
                record.uid = secret.uid();
                self.start(&record, report).await
            }
            Err(error) => Err(error),
        };
        if started.is_err() {
            // Failing this, the Job's deadline does it.
            let _ = self.delete::<Job>(&record.name, job.uid()).await;
            if record.uid.is_some() {
                let _ = self.delete::<Secret>(&record.name, record.uid.clone()).await;
            }
        }
        started
    }

    async fn find(&self, name: &str) -> Result<Option<Station>> {
        let Some(record) = self.record(name).await? else { return Ok(None) };
        Ok(Some(record.station(&self.pods(&record.id).await?)))
    }

    async fn list(&self) -> Result<Vec<Station>> {
        let which = ListParams::default().labels(SANDBOXES);
        let (secrets, all) = tokio::try_join!(self.all::<Secret>(which.clone()), self.all::<Pod>(which))?;
        let mut pods = HashMap::<_, Vec<_>>::new();
        for pod in all {
            pods.entry(pod.labels().get(ID).cloned().unwrap_or_default()).or_default().push(pod);
        }
        let records = secrets.iter().filter(|it| it.metadata.deletion_timestamp.is_none()).map(Record::read);
        Ok(records.flatten().map(|it| it.station(&pods.remove(&it.id).unwrap_or_default())).collect())
    }

    async fn annotate(&self, station: &Station, note: &str, lasting: bool) -> Result<()> {
        let record = self.record_of(station).await?;
        let mut patch = json!({ "metadata": { "uid": record.uid }, "stringData": { "note": note } });
        if lasting {
            patch["metadata"]["ownerReferences"] = Value::Null;
        }
        let (secrets, name, patch) = (self.api::<Secret>(), object_name(&station.name), Patch::Merge(patch));
        self.ask(secrets.patch(&name, &PatchParams::default(), &patch)).await?;
        // A client that needs it starts a new Job at once, where the old one would wait ever longer between Pods.
        if lasting
            && !record.lasting
            && let Some(job) = self.job_of(&record).await?
        {
            self.change_job(&job, json!({ "backoffLimit": 0 })).await?;
        }
        Ok(())
    }

    async fn wake(&self, station: &Station, report: &Reporter) -> Result<Station> {
        let record = self.record_of(station).await?;
        let started = self.start(&record, report).await;
        if started.is_err()
            && record.lasting
            && let Ok(Some(job)) = self.job_of(&record).await
            && job.spec.as_ref().is_some_and(|spec| spec.active_deadline_seconds.is_some())
        {
            let _ = self.delete::<Job>(&record.name, job.uid()).await;
        }
        started
    }

    async fn door(&self, station: &Station) -> Result<Door> {
        let pods = self.api::<Pod>();
        let lost = |cause: &dyn std::fmt::Display| {
            Error::new(Code::Network, format!("cannot reach the Pod of {}: {cause}", station.name))
        };
        let refused = |error: Error| if is_gone(&error) { lost(&"it is gone") } else { error };
        if station.phase != Phase::Running {
            return Err(lost(&"none runs"));
        } else if self.is_inside {
            // An address that was remembered could be another Pod's by now, which would learn the token.
            let pod = self.ask(pods.get(&station.life)).await.map_err(refused)?;
            let address = objects::address(&pod).ok_or_else(|| lost(&"it does not run"))?;
            return Ok(Door { url: format!("http://{address}"), ..Door::default() });
        }
        let mut tunnel = self.ask(pods.portforward(&station.life, &[PORT])).await.map_err(refused)?;
        let stream = tunnel.take_stream(PORT).ok_or_else(|| lost(&"its port was not forwarded"))?;
        Ok(Door {
            url: format!("http://localhost:{PORT}"),
            headers: Vec::new(),
            stream: Some(Box::new(stream)),
        })
    }

    async fn remove(&self, station: &Station) -> Result<()> {
        let record = match self.record_of(station).await {
            Err(error) if error.code == Code::NotFound => return Ok(()),
            record => record?,
        };
        if let Some(job) = self.job_of(&record).await? {
            self.delete::<Job>(&record.name, job.uid()).await?;
        }
        self.delete::<Secret>(&record.name, record.uid).await
    }
}
