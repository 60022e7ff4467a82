//! Keeps the generated part of docs/cli.md equal to the command tree.

use super::{Argument, Command, error_codes};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cli.md");
const REGENERATE: &str = "MARCOT_REGENERATE=1 cargo test --bin marcot reference";

#[test]
fn the_reference_matches_the_code() {
    let marker = format!("<!-- The rest is generated: {REGENERATE} -->\n");
    let page = fs_err::read_to_string(PAGE).unwrap();
    let (written, _) = page.split_once(&marker).expect("the page has lost its marker");
    let wanted = format!("{written}{marker}{}", generated());
    if std::env::var_os("MARCOT_REGENERATE").is_some() {
        fs_err::write(PAGE, wanted).unwrap();
    } else {
        assert!(page == wanted, "docs/cli.md is out of date; run: {REGENERATE}");
    }
}

fn generated() -> String {
    let root = Command::of(&crate::args::tree());
    let mut page = String::from("\n## Error codes\n\n| Code | Meaning |\n|---|---|\n");
    page.extend(error_codes().iter().map(|it| format!("| `{}` | {} |\n", it.code, it.meaning)));
    page += "\n## Commands\n\n| Command | Purpose |\n|---|---|\n";
    page.extend(
        root.commands.iter().map(|it| format!("| [`{0}`](#marcot-{0}) | {1} |\n", it.name, it.about)),
    );
    for command in &root.commands {
        page += &section("marcot", command);
    }
    let create = root.commands.iter().find(|command| command.name == "create").unwrap();
    page + "\n## Sandbox options\n" + &table(create.options.iter().filter(|option| is_sandbox_option(option)))
}

fn is_sandbox_option(option: &Argument) -> bool {
    option.group.as_deref() == Some("Sandbox options")
}

fn section(parent: &str, command: &Command) -> String {
    let name = format!("{parent} {}", command.name);
    let mut text = format!("\n### {name}\n\n{}.", command.about);
    text.extend(command.aliases.iter().map(|alias| format!(" Also spelled `{alias}`.")));
    text += &format!("\n\n    {}\n", command.usage);
    text += &table(command.arguments.iter().chain(&command.options).filter(|it| it.group.is_none()));
    if command.options.iter().any(is_sandbox_option) {
        text += "\nIt also takes the [sandbox options](#sandbox-options).\n";
    }
    for paragraph in command.notes.iter().flat_map(|notes| notes.split("\n\n")) {
        text += &match paragraph.strip_prefix("Examples:") {
            Some(examples) => format!("\n```sh{}\n```\n", examples.replace("\n  ", "\n")),
            None => format!("\n{paragraph}\n"),
        };
    }
    text + &command.commands.iter().map(|below| section(&name, below)).collect::<String>()
}

fn table<'a>(arguments: impl Iterator<Item = &'a Argument>) -> String {
    let row = |argument: &Argument| {
        let short = argument.short.map(|letter| format!("-{letter}, ")).unwrap_or_default();
        let mut help = argument.help.replace('*', "\\*");
        if !argument.choices.is_empty() {
            help += &format!(" (`{}`)", argument.choices.join("`, `"));
        }
        help.extend(argument.default.iter().map(|default| format!(" [default: {default}]")));
        format!("| `{short}{}` | {help} |\n", argument.spelling)
    };
    let rows: String = arguments.map(row).collect();
    if rows.is_empty() { rows } else { format!("\n| Argument | Meaning |\n|---|---|\n{rows}") }
}
