//! The command tree as data, from which come the manifest and the reference page.

#[cfg(test)]
mod page;

use clap::ArgAction;
use marcot::api::{self, Code, Error, Event, Input};
use schemars::SchemaGenerator;
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Serialize)]
struct Command {
    name: String,
    aliases: Vec<String>,
    about: String,
    usage: String,
    /// More about it, and examples.
    notes: Option<String>,
    arguments: Vec<Argument>,
    options: Vec<Argument>,
    commands: Vec<Command>,
}

#[derive(Serialize)]
struct Argument {
    long: Option<String>,
    short: Option<char>,
    /// What its value is called, if it takes one.
    value: Option<String>,
    help: String,
    /// The heading that it has in help, if it is shared with other commands.
    group: Option<String>,
    required: bool,
    repeats: bool,
    default: Option<String>,
    choices: Vec<String>,
    #[serde(skip)]
    #[cfg(test)]
    spelling: String,
}

impl Command {
    fn of(command: &clap::Command) -> Command {
        let arguments = |positional: bool| {
            let own = command.get_arguments().filter(|arg| arg.get_id() != "help");
            own.filter(|arg| arg.is_positional() == positional).map(Argument::of).collect()
        };
        Command {
            name: command.get_name().into(),
            aliases: command.get_visible_aliases().map(String::from).collect(),
            about: command.get_about().map(ToString::to_string).unwrap_or_default(),
            usage: command.clone().render_usage().to_string().replacen("Usage: ", "", 1),
            notes: command.get_after_help().map(ToString::to_string),
            arguments: arguments(true),
            options: arguments(false),
            commands: command
                .get_subcommands()
                .filter(|it| it.get_name() != "help")
                .map(Command::of)
                .collect(),
        }
    }
}

impl Argument {
    fn of(arg: &clap::Arg) -> Argument {
        let takes_value = arg.get_action().takes_values();
        Argument {
            long: arg.get_long().map(String::from),
            short: arg.get_short(),
            value: arg.get_value_names().filter(|_| takes_value).map(|names| names.join(" ")),
            help: arg.get_help().map(ToString::to_string).unwrap_or_default(),
            group: arg.get_help_heading().map(String::from),
            required: arg.is_required_set(),
            repeats: matches!(arg.get_action(), ArgAction::Append),
            default: arg
                .get_default_values()
                .first()
                .filter(|_| takes_value)
                .map(|it| it.to_string_lossy().into()),
            choices: arg.get_possible_values().iter().map(|value| value.get_name().into()).collect(),
            #[cfg(test)]
            spelling: arg.to_string(),
        }
    }
}

#[derive(Serialize)]
struct ErrorCode {
    code: String,
    meaning: String,
}

fn error_codes() -> Vec<ErrorCode> {
    let schema = schemars::schema_for!(Code);
    let text = |value: &Value| value.as_str().unwrap_or_default().into();
    let codes = schema.get("oneOf").and_then(Value::as_array).into_iter().flatten();
    codes.map(|code| ErrorCode { code: text(&code["const"]), meaning: text(&code["description"]) }).collect()
}

/// The schemas refer to `#/$defs/…` of the manifest itself.
pub fn manifest() -> Value {
    let mut schemas = SchemaGenerator::default();
    let root = Command::of(&crate::args::tree());
    json!({
        "name": root.name,
        "version": crate::VERSION,
        "options": root.options,
        "commands": root.commands,
        "error_codes": error_codes(),
        "operations": api::operation::describe(&mut schemas),
        "error": schemas.subschema_for::<Error>(),
        "event": schemas.subschema_for::<Event>(),
        "input": schemas.subschema_for::<Input>(),
        "$defs": schemas.take_definitions(true),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operation_has_a_verb() {
        let tree = crate::args::tree();
        for operation in api::operation::describe(&mut SchemaGenerator::default()) {
            let verb = match operation.name {
                "fs.download" | "fs.upload" => "cp",
                "hold" | "detach" => continue,
                "tag.ls" | "tag.rm" => "tag",
                "input" => "attach",
                "connect" | "fs.patch" | "fs.set" | "fs.ln" | "fs.group" | "fs.account" => "ssh",
                "import" | "cache.get" | "cache.put" => "create",
                name => name,
            };
            // What follows a verb that has no subcommands is a step of it.
            let found = verb.split('.').try_fold(&tree, |command, word| match command.has_subcommands() {
                true => command.find_subcommand(word),
                false => Some(command),
            });
            assert!(found.is_some(), "{}", operation.name);
        }
    }

    #[test]
    fn the_manifest_defines_all_that_it_refers_to() {
        let manifest = manifest();
        for reference in manifest.to_string().split("\"$ref\":\"#").skip(1) {
            let pointer = reference.split('"').next().unwrap();
            assert!(manifest.pointer(pointer).is_some(), "{pointer}");
        }
        assert!(error_codes().iter().any(|it| it.code == "not_found" && !it.meaning.is_empty()));
    }
}
