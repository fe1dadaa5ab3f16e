//! DOCA's JSON files, whose keys are long flags. They may have comments, and repeat a key.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Command, CommandFactory};
use jsonc_parser::ast::{Object, ObjectProp, Value};
use jsonc_parser::common::Ranged;
use jsonc_parser::tokens::Token;
use jsonc_parser::{CollectOptions, ParseOptions, Scanner};

use crate::Misuse;
use crate::output::quoted;

const GROUPS: [&str; 2] = ["doca_general_flags", "doca_program_flags"];

/// A real file has three levels. The parser recurses, so there must be a limit.
const MAX_NESTING: usize = 32;

/// The arguments, followed by those of the `--json` file that they do not override.
pub fn with_file<F: CommandFactory>(mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let matches = F::command().get_matches_from(&arguments);
    let (name, given) = matches.subcommand().expect("one is required");
    let Some(path) = given.get_one::<PathBuf>("json") else { return Ok(arguments) };
    let program = F::command().find_subcommand(name).expect("it was just matched").clone();
    let text = crate::flags::read_settings(path)
        .with_context(|| format!("cannot read {}", quoted(path.display())))?;
    let mut file = File { text: &text, program, given, flags: Vec::new(), seen: Vec::new() };
    file.read().map_err(|error| Misuse(format!("in {}: {error:#}", quoted(path.display()))))?;
    arguments.extend(file.flags.into_iter().map(OsString::from));
    Ok(arguments)
}

struct File<'a> {
    text: &'a str,
    program: Command,
    given: &'a ArgMatches,
    flags: Vec<String>,
    /// The flags that take one value, and have had it.
    seen: Vec<String>,
}

impl File<'_> {
    fn read(&mut self) -> Result<()> {
        let (mut scanner, mut depth) = (Scanner::new(self.text), 0usize);
        while let Some(token) = scanner.scan()? {
            match token {
                Token::OpenBrace | Token::OpenBracket => depth += 1,
                Token::CloseBrace | Token::CloseBracket => depth = depth.saturating_sub(1),
                _ => {}
            }
            ensure!(depth <= MAX_NESTING, "it nests deeper than the limit of {MAX_NESTING}");
        }
        match jsonc_parser::parse_to_ast(
            self.text,
            &CollectOptions::default(),
            &ParseOptions::default(),
        )?
        .value
        {
            Some(Value::Object(object)) => self.take_all(&object),
            _ => bail!("write an object with {} and {}", GROUPS[0], GROUPS[1]),
        }
    }

    fn take_all(&mut self, object: &Object) -> Result<()> {
        let text = self.text;
        object.properties.iter().try_for_each(|property| match &property.value {
            Value::Object(group) if GROUPS.contains(&property.name.as_str()) => {
                self.take_all(group)
            }
            _ => self.take(property).with_context(|| {
                let line = text[..property.start()].matches('\n').count() + 1;
                format!("line {line}, {:?}", property.name.as_str())
            }),
        })
    }

    fn take(&mut self, ObjectProp { name, value, .. }: &ObjectProp) -> Result<()> {
        let key = name.as_str();
        let is_called = |flag: &&clap::Arg| {
            flag.get_long()
                .into_iter()
                .chain(flag.get_all_aliases().unwrap_or_default())
                .any(|it| it == key)
        };
        let flag = self.program.get_arguments().filter(|it| it.get_id() != "json").find(is_called);
        let flag = flag.ok_or_else(|| {
            anyhow!("the {} has no such flag; -h lists them", self.program.get_name())
        })?;
        let (id, action) = (flag.get_id().to_string(), flag.get_action().clone());
        let values = match (value, &action) {
            (Value::Array(values), ArgAction::Append) => &values.elements[..],
            (value, ArgAction::Append) => std::slice::from_ref(value),
            _ if self.seen.contains(&id) => bail!("it is given twice; keep one"),
            (value, _) => {
                self.seen.push(id.clone());
                std::slice::from_ref(value)
            }
        };
        for value in values {
            let word = match (value, &action) {
                (Value::NullKeyword(_), _) => continue,
                (Value::BooleanLit(set), ArgAction::SetTrue) if !set.value => continue,
                (Value::BooleanLit(_), ArgAction::SetTrue) => format!("--{key}"),
                (_, ArgAction::SetTrue) => bail!("write true or false, with no quotes"),
                (Value::StringLit(text), _) => format!("--{key}={}", text.value.trim()),
                (Value::NumberLit(number), _) => format!("--{key}={}", number.value),
                _ => bail!("write one number or one string"),
            };
            if let Err(error) = self.program.try_get_matches_from_mut(["", &word]) {
                let text = error.to_string();
                bail!(
                    "{}",
                    text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ")
                );
            }
            if self.given.value_source(&id) != Some(ValueSource::CommandLine) {
                self.flags.push(word);
            }
        }
        Ok(())
    }
}
