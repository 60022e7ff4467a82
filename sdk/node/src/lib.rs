//! The native half of the Node SDK.

use napi::bindgen_prelude::{Buffer, Env, PromiseRaw, Result};
use napi_derive::napi;
use std::sync::Arc;

#[napi(object)]
pub struct Item {
    pub json: String,
    pub data: Option<Buffer>,
}

fn promise(
    env: &Env,
    item: impl Future<Output = marcot_bridge::Item> + Send + 'static,
) -> Result<PromiseRaw<'_, Item>> {
    env.spawn_future(async move {
        let marcot_bridge::Item { json, data } = item.await;
        Ok(Item { json, data: data.map(|data| Vec::from(data).into()) })
    })
}

#[napi]
pub struct Client(marcot_bridge::Client);

#[napi]
impl Client {
    #[napi(constructor)]
    pub fn new(
        home: Option<String>,
        host: Option<String>,
        token: Option<String>,
        on: Option<String>,
    ) -> Client {
        Client(marcot_bridge::Client::new(home.as_deref(), host.as_deref(), token.as_deref(), on.as_deref()))
    }

    #[napi]
    pub fn start(&self, operation: String, arguments: String) -> Call {
        Call(self.0.start(operation, arguments).into())
    }
}

#[napi]
pub struct Call(Arc<marcot_bridge::Call>);

#[napi]
impl Call {
    #[napi]
    pub fn next<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Item>> {
        let call = self.0.clone();
        promise(env, async move { call.next().await })
    }

    #[napi]
    pub fn outcome<'env>(&self, env: &'env Env) -> Result<PromiseRaw<'env, Item>> {
        let call = self.0.clone();
        promise(env, async move { call.outcome().await })
    }

    /// The data is copied before this returns.
    #[napi]
    pub fn send<'env>(
        &self,
        env: &'env Env,
        json: String,
        data: Option<&[u8]>,
    ) -> Result<PromiseRaw<'env, Item>> {
        let (call, data) = (self.0.clone(), data.map(|data| data.to_vec().into()));
        promise(env, async move { call.send(marcot_bridge::Item { json, data }).await })
    }

    #[napi]
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

#[napi]
pub fn use_program(path: String) {
    marcot_bridge::use_program(path);
}
