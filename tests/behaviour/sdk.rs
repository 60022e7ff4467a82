//! The Rust SDK, and the holds that make a sandbox die with its program.

use std::collections::BTreeMap;
use std::time::Duration;

use marcot::api::{self, Request};
use marcot::{Client, Job, Result};
use serde_json::{Value, json};

use crate::harness::*;

cases! {
    [BACKENDS] the_scenarios_of_every_sdk_pass;
    [HOST]
        a_sandbox_goes_with_its_value_unless_it_is_detached,
        a_hold_that_has_ended_or_is_made_up_takes_no_sandbox,
        large_input_and_a_watch_go_through_the_builders;
}

fn with_client<T>(t: &World, work: impl AsyncFnOnce(Client) -> Result<T>) -> T {
    marcot::use_program(env!("CARGO_BIN_EXE_marcot"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(work(Client::with_home(t.home()).unwrap())).unwrap()
}

fn create(t: &World, client: &Client) -> marcot::Builder<api::Create, marcot::Sandbox> {
    let backend = if t.is_vm() { api::Backend::Vm } else { api::Backend::Namespace };
    client.create("builtin:busybox").name(t.name()).backend(backend)
}

/// Whether `actual` has all that `part` has.
fn has(actual: &Value, part: &Value) -> bool {
    match (actual, part) {
        (Value::Object(_), Value::Object(part)) => part.iter().all(|(key, part)| has(&actual[key], part)),
        (Value::Array(all), Value::Array(part)) => {
            all.len() == part.len() && all.iter().zip(part).all(|(actual, part)| has(actual, part))
        }
        _ => actual == part,
    }
}

async fn finish(mut job: Job) -> Result<Value> {
    let mut data = Vec::new();
    while let Some(output) = job.next().await {
        data.extend(output.data.iter().filter(|_| output.stream == api::Stdio::Stdout));
    }
    Ok(json!({ "data": String::from_utf8(data).unwrap(), "reply": job.wait().await? }))
}

/// Does a step through the methods of `Sandbox`, and gives what it can check.
async fn perform(t: &World, client: &Client, made: &mut Vec<marcot::Sandbox>, step: &Value) -> Result<Value> {
    use Request as R;
    let request = serde_json::from_value(json!({ "op": step["op"], "args": step["args"] })).unwrap();
    let input = step["input"].as_str().map(String::from);
    if let R::Create(it) = request {
        let create = create(t, client)
            .with(|to| to.options = api::Options { backend: to.options.backend, ..it.options });
        made.push(create.await?);
        return Ok(json!({ "reply": made[0].inspect().await? }));
    }
    let named = ["/sandbox", "/at/sandbox", "/from", "/reference"].map(|key| step["args"].pointer(key));
    let sb = client.sandbox(match request {
        R::Cat(_) => made[0].name(),
        _ => named.iter().flatten().next().unwrap().as_str().unwrap(),
    });
    let (sb, data) = (sb.await?, |data| Ok(json!({ "data": String::from_utf8(data).unwrap() })));
    let reply = match request {
        R::Inspect(_) => json!(sb.inspect().await?),
        R::Pause(_) => json!(sb.pause().await?),
        R::Resume(_) => json!(sb.resume().await?),
        R::Start(_) => json!(sb.start().await?),
        R::Stop(it) => json!(sb.stop().grace(it.grace.unwrap().0).await?),
        R::Update(it) => json!(sb.update().allow(it.options.allow).remove_rules(it.remove_rules).await?),
        R::Remove(_) => json!(sb.remove().await?),
        R::Exec(api::Exec { command, id, detach, output, .. }) => {
            let timeout = command.timeout.map_or(Duration::ZERO, |span| span.0);
            let exec = sb.exec(command.argv).env(command.env).timeout(timeout);
            let exec = exec.workdir(command.workdir.unwrap_or("/".into()));
            match (id, input) {
                (Some(id), _) if detach => json!({ "job": exec.id(id).background().await? }),
                (_, Some(input)) => json!(exec.input(input).await?),
                _ if output.collect => json!(exec.await?),
                _ => return finish(exec.spawn().await?).await,
            }
        }
        R::Attach(it) => return finish(sb.attach(it.job).offset(it.offset).await?).await,
        R::Jobs(_) => json!({ "jobs": sb.jobs().await? }),
        R::SendSignal(it) => json!(sb.signal(it.job, it.signal).await?),
        R::WriteFile(it) => {
            json!(sb.write(it.at.path, input.unwrap()).parents(it.parents).mode(it.mode.unwrap()).await?)
        }
        R::ReadFile(it) => {
            return data(sb.read(it.at.path).offset(it.offset).with(|to| to.length = it.length).await?);
        }
        R::StatFile(it) => json!(sb.stat(it.at.path).await?),
        R::ListFiles(it) => json!(sb.ls(it.at.path).await?),
        R::MoveFile(it) => json!(sb.mv(it.at.path, it.to).await?),
        R::RemoveFile(it) => json!(sb.rm(it.at.path).recursive(it.recursive).await?),
        R::Grep(it) => json!(sb.grep(it.at.path, it.pattern).ignore_case(it.ignore_case).await?),
        R::Diff(_) => json!({ "changes": sb.diff().await? }),
        R::Log(it) => json!({ "nodes": sb.log().limit(it.limit.unwrap()).await? }),
        R::Cat(it) => return data(sb.cat(it.reference, it.path).await?),
        R::Undo(_) => json!(sb.undo().await?),
        R::Checkout(it) => json!(sb.checkout(it.reference).with(|to| to.guard = it.guard).await?),
        R::Merge(it) => json!(sb.merge(it.reference).await?),
        R::Fork(it) => {
            made.extend(sb.fork(it.count.unwrap()).await?);
            json!({ "sandboxes": made[1..].iter().map(|it| json!({ "name": it.name() })).collect::<Vec<_>>() })
        }
        R::Egress(it) => {
            let (mut feed, mut events) = (sb.egress().denied(it.denied).await?, Vec::new());
            while let Some(entry) = feed.next().await? {
                events.push(entry);
            }
            return Ok(json!({ "events": events }));
        }
        other => panic!("no method is called for {other:?}"),
    };
    Ok(json!({ "reply": reply }))
}

fn the_scenarios_of_every_sdk_pass(t: &World) {
    let scenarios: BTreeMap<String, Vec<Value>> =
        serde_json::from_str(include_str!("../../sdk/scenarios.json")).unwrap();
    with_client(t, async |client| {
        for steps in scenarios.values() {
            let (mut saved, mut made) = (BTreeMap::<String, String>::new(), Vec::new());
            for step in steps {
                let fill = |text: String, (name, value): (&String, &String)| {
                    text.replace(&["{{", name, "}}"].concat(), value)
                };
                let step: Value = saved.iter().fold(step.to_string(), fill).parse().unwrap();
                let outcome = perform(t, &client, &mut made, &step).await;
                let outcome =
                    outcome.unwrap_or_else(|error| json!({ "error": error.code, "why": error.message }));
                let mut events = outcome["events"].as_array().into_iter().flatten();
                assert!(
                    outcome["error"] == step["error"]
                        && ["reply", "data"]
                            .iter()
                            .all(|key| step.get(key).is_none_or(|it| has(&outcome[key], it)))
                        && step.get("event").is_none_or(|it| events.any(|event| has(event, it))),
                    "{step}: {outcome}"
                );
                for (name, path) in step["save"].as_object().into_iter().flatten() {
                    let found =
                        outcome.pointer(&format!("/reply/{}", path.as_str().unwrap().replace('.', "/")));
                    saved.insert(name.clone(), found.unwrap().as_str().unwrap().into());
                }
            }
        }
        Ok(())
    });
}

async fn until_gone(client: &Client, name: &str) {
    let gone = async {
        while client.sandbox(name).await.is_ok() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(300), gone).await.expect(name);
}

fn a_sandbox_goes_with_its_value_unless_it_is_detached(t: &World) {
    with_client(t, async |client| {
        let parent = create(t, &client).await?;
        let [dropped, stopped, mut detached] = parent.fork(3).await?.try_into().unwrap();
        let early = create(t, &client).detach(true).await?;
        let names = [&parent, &dropped, &stopped, &detached, &early].map(|it| it.name().to_owned());

        drop((parent, dropped));
        until_gone(&client, &names[0]).await;
        until_gone(&client, &names[1]).await;
        assert_eq!(stopped.kill().await?.state, State::Stopped);
        detached.detach().await?;
        drop((stopped, detached, early));
        until_gone(&client, &names[2]).await;
        for name in &names[3..] {
            assert_eq!(client.sandbox(name).await?.sh("echo alive").await?.stdout, "alive\n");
        }
        Ok(())
    });
}

fn a_hold_that_has_ended_or_is_made_up_takes_no_sandbox(t: &World) {
    with_client(t, async |client| {
        let holder = client.hold().await?;
        let ended = holder.id().to_owned();
        holder.end().await;
        for hold in [ended, "../store".into()] {
            let name = t.name();
            let made = create(t, &client).name(&name).with(|it| it.hold = Some(hold)).await;
            assert_eq!(made.unwrap_err().code, Code::NotFound);
            assert_eq!(client.sandbox(name).await.unwrap_err().code, Code::NotFound);
        }
        Ok(())
    });
}

fn large_input_and_a_watch_go_through_the_builders(t: &World) {
    with_client(t, async |client| {
        let sb = create(t, &client).await?;
        let (before, mut changes) = (sb.inspect().await?.head, sb.watch("/tmp").await?);
        sb.mkdir("/tmp/new").await?;
        assert_eq!(changes.next().await?.unwrap().path.path, "/tmp/new");

        let data: Vec<u8> = (0..=250).cycle().take(9 << 20).collect();
        assert_eq!(sb.exec(["true"]).input(data.clone()).await?.exit_code, Some(0));
        let mut job = sb.exec(["tee", "/copy"]).input(data.clone()).spawn().await?;
        let mut echoed = Vec::new();
        while let Some(output) = job.next().await {
            echoed.extend(output.data);
        }
        job.wait().await?;
        assert!(echoed == data && sb.read("/copy").await? == data);
        let paths: Vec<_> = sb.diff().since(before).await?.into_iter().map(|it| it.path.path).collect();
        assert_eq!(paths, ["/copy", "/tmp/new"]);
        sb.remove().await
    });
}
