//! How people name a model, and which of a repository's files that means.

use marcot_api::{Code, Error, Result};

const SUFFIX: &str = ".gguf";
/// What a repository with several files gives to those who name none.
const USUAL: &str = "Q4_K_M";
const SHOWN: usize = 30;

#[derive(Debug, PartialEq)]
pub struct Name {
    /// `OWNER/REPOSITORY`.
    pub repository: String,
    wanted: Wanted,
}

#[derive(Debug, PartialEq)]
enum Wanted {
    Usual,
    Quantization(String),
    File(String),
}

/// For one of a model's parts: what comes before the numbers, its number, and their count.
fn part(file: &str) -> Option<(&str, u32, u32)> {
    let (rest, count) = file.strip_suffix(SUFFIX)?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    Some((stem, number.parse().ok()?, count.parse().ok()?)).filter(|_| number.len() == 5 && count.len() == 5)
}

/// All the files of the model that starts with this one.
pub fn parts(first: &str) -> Vec<String> {
    let Some((stem, _, count)) = part(first) else { return vec![first.into()] };
    (1..=count.max(1)).map(|number| format!("{stem}-{number:05}-of-{count:05}{SUFFIX}")).collect()
}

impl Name {
    pub fn parse(text: &str) -> Result<Name> {
        let bare = ["hf.co/", "huggingface.co/"]
            .iter()
            .find_map(|host| text.trim_start_matches("https://").strip_prefix(host))
            .unwrap_or(text);
        let (path, quantization) = bare.split_once(':').map_or((bare, None), |(a, b)| (a, Some(b)));
        let is_word = |word: &str| {
            word.starts_with(|c: char| c != '.')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let wrong = || {
            Error::invalid(format!("`{text}` is not the name of a model")).hint(
                "write OWNER/REPOSITORY, OWNER/REPOSITORY:QUANTIZATION or OWNER/REPOSITORY/FILE.gguf; --model also takes ./FILE.gguf",
            )
        };
        let mut words = path.splitn(3, '/');
        let owner = words.next().filter(|&it| is_word(it)).ok_or_else(wrong)?;
        let repository = words.next().filter(|&it| is_word(it)).ok_or_else(wrong)?;
        let wanted = match (words.next(), quantization) {
            (None, None) => Wanted::Usual,
            (None, Some(word)) if is_word(word) => Wanted::Quantization(word.into()),
            (Some(file), None) if file.ends_with(SUFFIX) => Wanted::File(file.into()),
            _ => return Err(wrong()),
        };
        Ok(Name { repository: format!("{owner}/{repository}"), wanted })
    }

    /// The file that is meant, or the first of its parts. `place` says where these files are.
    pub fn choose<'a>(&self, files: impl IntoIterator<Item = &'a str>, place: &str) -> Result<&'a str> {
        // A projector is no model by itself.
        let is_model = |file: &&str| {
            file.ends_with(SUFFIX)
                && !file.contains("mmproj")
                && part(file).is_none_or(|(_, number, _)| number == 1)
        };
        let models: Vec<_> = files.into_iter().filter(is_model).collect();
        let words = |text: &str| format!("-{}-", text.to_ascii_lowercase().replace(['.', '/'], "-"));
        let is_meant = |file: &&str| match &self.wanted {
            Wanted::Usual => models.len() == 1 || words(file).contains(&words(USUAL)),
            Wanted::Quantization(word) => words(file).contains(&words(word)),
            Wanted::File(wanted) => file == wanted,
        };
        let (meant, repository): (Vec<_>, _) =
            (models.iter().copied().filter(is_meant).collect(), &self.repository);
        let (code, problem, offered) = match (&meant[..], &self.wanted) {
            ([file], _) => return Ok(file),
            _ if models.is_empty() => {
                return Err(Error::new(
                    Code::NotFound,
                    format!("there is no GGUF file of {repository} {place}"),
                ));
            }
            ([], Wanted::Usual) => (Code::Ambiguous, "several files".into(), &models),
            ([], Wanted::Quantization(word) | Wanted::File(word)) => {
                (Code::NotFound, format!("no {word}"), &models)
            }
            _ => (Code::Ambiguous, "several such files".into(), &meant),
        };
        let offered = offered[..offered.len().min(SHOWN)].join(", ");
        Err(Error::new(code, format!("{repository} has {problem} {place}"))
            .hint(format!("write {repository}/FILE, with one of: {offered}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_picks_one_file_or_says_why_not() {
        let files = [
            "README.md",
            "m-Q4_K_M.gguf",
            "m.Q4_K.gguf",
            "mmproj-Q4_K_M.gguf",
            "F16/m-F16-00002-of-00002.gguf",
            "F16/m-F16-00001-of-00002.gguf",
            "m-BF16.gguf",
            "a-Q8_0.gguf",
            "b-Q8_0.gguf",
        ];
        let choose = |name| Name::parse(name).unwrap().choose(files, "here").map_err(|error| error.code);
        assert_eq!(choose("o/r"), Ok(files[1]));
        assert_eq!(choose("https://hf.co/o/r:q4_k"), Ok(files[2]));
        assert_eq!(choose("o/r:F16"), Ok(files[5]));
        assert_eq!(choose("o/r/b-Q8_0.gguf"), Ok(files[8]));
        assert_eq!(choose("o/r:Q8_0"), Err(Code::Ambiguous));
        assert_eq!(choose("o/r:Q2_K"), Err(Code::NotFound));
        assert_eq!(parts(files[5]), [files[5], files[4]]);
        for wrong in ["", "llama", "o/", "../r", "o/r:", "o/r/file.bin", "o/r/f.gguf:Q8_0", "o/r?x"] {
            assert!(Name::parse(wrong).is_err(), "{wrong}");
        }
    }
}
