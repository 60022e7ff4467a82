//! The HTTP API as an OpenAPI 3.1 document, made from the list of operations.

use marcot::api::{self, Error, Event, Input};
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::http::STATUSES;

const ABOUT: &str = "Each operation is `POST /v1/NAME`, with its arguments as JSON. With `Accept: application/x-ndjson` \
                     the answer is a stream of `Line`s. With `Content-Type: application/x-ndjson` the arguments are \
                     the first line, and each further line is an `Input`.";

pub fn openapi() -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut generator = settings.into_generator();
    let operations = api::operation::describe(&mut generator);
    let (error, event) = (generator.subschema_for::<Error>(), generator.subschema_for::<Event>());
    generator.subschema_for::<Input>();
    let mut schemas = generator.take_definitions(true);
    let line = json!({
        "description": "An event, or at the end the reply, which has `ok`. An empty object is a heartbeat.",
        "type": "object",
        "properties": { "event": event, "ok": { "type": "boolean" }, "data": {}, "error": error },
    });
    schemas.insert("Line".into(), line);
    let answer = |ok: bool, key: &str, schema: &schemars::Schema| {
        let events = json!({ "type": "array", "items": event });
        let properties = json!({ "ok": { "const": ok }, key: schema, "events": events });
        json!({ "schema": { "type": "object", "required": ["ok", key], "properties": properties } })
    };
    let statuses = STATUSES.map(|(status, meaning)| format!("- {status}: {meaning}")).join("\n");
    let failure =
        json!({ "description": statuses, "content": { "application/json": answer(false, "error", &error) } });
    let failed = json!({ "$ref": "#/components/responses/Failure" });

    let mut paths = Map::new();
    for api::operation::Description { name, request, reply } in operations {
        let request_type = request.get("$ref").and_then(Value::as_str).and_then(|it| it.rsplit('/').next());
        let about = request_type.and_then(|it| schemas.get(it)?.get("description"));
        let lines = json!({ "schema": { "$ref": "#/components/schemas/Line" } });
        let content =
            json!({ "application/json": answer(true, "data", &reply), "application/x-ndjson": lines });
        let mut post = json!({
            "operationId": name,
            "description": about.unwrap_or(&name.into()),
            "requestBody": { "content": { "application/json": { "schema": request } } },
            "responses": { "200": { "description": "It is done.", "content": content }, "default": failed },
        });
        if ["create", "fork"].contains(&name) {
            post["parameters"] = json!([{
                "name": "Idempotency-Key",
                "in": "header",
                "description": "For 24 hours, the same request with the same key gets the first one's reply.",
                "schema": { "type": "string", "minLength": 1 },
            }]);
        }
        paths.insert(format!("/v1/{name}"), json!({ "post": post }));
    }
    let get = |id: &str, about: &str, kind: &str| {
        let done = json!({ "description": about, "content": { kind: {} } });
        json!({ "get": { "operationId": id, "responses": { "200": done, "default": failed } } })
    };
    paths.insert("/health".into(), get("health", "The server is up.", "application/json"));
    paths["/health"]["get"]["security"] = json!([]);
    paths.insert("/metrics".into(), get("metrics", "Metrics for Prometheus.", "text/plain"));

    json!({
        "openapi": "3.1.0",
        "info": { "title": "marcot", "version": env!("CARGO_PKG_VERSION"), "description": ABOUT },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": { "Failure": failure },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_document_is_current() {
        let committed: serde_json::Value =
            serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap();
        assert!(committed == super::openapi(), "docs/openapi.json is out of date; run `make openapi`");
    }
}
