//! Lists sandboxes, a page at a time.

use axum::Json;
use axum::http::Uri;
use axum::response::{AppendHeaders, IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::E2b;
use crate::failure::{Failure, Result};
use crate::http::{decode, query};

const DEFAULT_LIMIT: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Paging {
    order: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

/// Newest first, unless asked otherwise. A token is the place of a page's last item, so it holds whatever
/// comes and goes between two pages.
pub fn page(uri: &Uri, items: impl IntoIterator<Item = (Timestamp, String, Value)>) -> Result<Response> {
    let Paging { order, limit, next_token } = query(uri)?;
    let (ascends, limit) = (order.as_deref() == Some("asc"), limit.unwrap_or(DEFAULT_LIMIT).max(1));
    let is_to_come = |place: &String| {
        next_token.as_ref().is_none_or(|last| if ascends { place > last } else { place < last })
    };
    let placed =
        items.into_iter().map(|(time, id, item)| (format!("{:020}.{id}", time.as_nanosecond()), item));
    let mut items: Vec<_> = placed.filter(|(place, _)| is_to_come(place)).collect();
    items.sort_by(|a, b| if ascends { a.0.cmp(&b.0) } else { b.0.cmp(&a.0) });
    let next = (items.len() > limit).then(|| ("x-next-token", items[limit - 1].0.clone()));
    let items: Vec<_> = items.into_iter().take(limit).map(|(_, item)| item).collect();
    Ok((AppendHeaders(next), Json(items)).into_response())
}

impl E2b {
    pub(crate) async fn list(&self, uri: &Uri) -> Result<Response> {
        let (mut sandboxes, mut states) = (self.all().await?, Vec::new());
        for (key, value) in query::<Vec<(String, String)>>(uri)? {
            match key.as_str() {
                "state" => states.extend(value.split(',').map(String::from)),
                "template" => sandboxes.retain(|it| it.settings.template == value),
                "startedAfter" => {
                    let time: Timestamp = value.parse().map_err(Failure::invalid)?;
                    sandboxes.retain(|it| it.info.created >= time);
                }
                // A query inside the query, whose keys and values were escaped once more before that.
                "metadata" => value.split('&').filter_map(|pair| pair.split_once('=')).for_each(|pair| {
                    let [key, value] = [pair.0, pair.1].map(|text| decode(&decode(text)));
                    sandboxes.retain(|it| it.settings.metadata.get(&key) == Some(&value));
                }),
                _ => {}
            }
        }
        if !uri.path().starts_with("/v2/") {
            states = vec!["running".into()];
        }
        sandboxes.retain(|it| states.is_empty() || states.iter().any(|state| state == it.state()));
        page(uri, sandboxes.iter().map(|it| (it.info.created, it.id(), it.summary())))
    }
}
