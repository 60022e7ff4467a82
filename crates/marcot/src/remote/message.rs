//! What a client and `marcot serve` say to each other. `docs/serving.md` specifies it.

use bytes::Bytes;
use marcot_api::{Error, Event, Input, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// From a client: a request, input for one, or its cancellation.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Up {
    pub id: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Input>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cancel: bool,
}

/// From the server: an event, or a reply, which has `ok`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Down {
    #[serde(skip_serializing_if = "Value::is_null")]
    pub id: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event: Option<Event>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ok: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    /// Those of a call whose answer is not streamed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Event>,
}

impl Down {
    pub fn event(id: Value, event: Event) -> Down {
        Down { id, event: Some(event), ..Down::default() }
    }

    pub fn reply(id: Value, reply: Result<Value>) -> Down {
        match reply {
            Ok(data) => Down { id, ok: Some(true), data: Some(data), ..Down::default() },
            Err(error) => Down { id, ok: Some(false), error: Some(error), ..Down::default() },
        }
    }
}

pub trait Message: Serialize + DeserializeOwned {
    fn bulk(&mut self) -> Option<&mut Bytes>;

    /// As JSON, with a newline.
    fn line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).expect("messages have only string keys");
        line.push(b'\n');
        line
    }

    /// As a line, and then its data, which is thus spared base64.
    fn pack(mut self) -> Bytes {
        let data = self.bulk().map(std::mem::take).unwrap_or_default();
        [&self.line(), &data[..]].concat().into()
    }

    fn unpack(mut packed: Bytes) -> serde_json::Result<Self> {
        let end = packed.iter().position(|byte| *byte == b'\n').map_or(packed.len(), |at| at + 1);
        let mut message: Self = serde_json::from_slice(&packed.split_to(end))?;
        if let Some(data) = message.bulk().filter(|_| !packed.is_empty()) {
            *data = packed;
        }
        Ok(message)
    }
}

impl Message for Up {
    fn bulk(&mut self) -> Option<&mut Bytes> {
        match &mut self.input {
            Some(Input::Data { data }) => Some(data),
            _ => None,
        }
    }
}

impl Message for Down {
    fn bulk(&mut self) -> Option<&mut Bytes> {
        match &mut self.event {
            Some(Event::Data { data } | Event::Output { data, .. }) => Some(data),
            _ => None,
        }
    }
}
