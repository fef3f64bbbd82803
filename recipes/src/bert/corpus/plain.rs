//! Reads text files with a sentence on each line and a blank line after each document.

use std::path::PathBuf;

use baton_data::text::{Lines, Place};
use baton_data::{Error, Fingerprint, Result};

use super::WordPieces;
use super::pairs::{Documents, Tokenising};

/// A shard is a run of lines, over one file or several.
#[derive(Default)]
pub struct Shard {
    parts: Vec<Part>,
    pub sentences: u64,
    /// This counts the sentences' bytes alone, so that line ends and encodings do not move a shard's
    /// bounds.
    bytes: u64,
}

struct Part {
    path: PathBuf,
    start: Place,
    end: Place,
    /// The whole file's text has this many bytes.
    length: u64,
}

/// Cuts the files into shards of about `bytes`. There are none if no line is a sentence. The
/// fingerprint covers the sentences and where documents begin.
pub fn shards(files: &[PathBuf], bytes: u64) -> Result<(Vec<Shard>, Fingerprint)> {
    let (mut shards, mut fingerprint) = (vec![Shard::default()], Fingerprint::default());
    for path in files {
        let (mut lines, first_shard) = (Lines::open(path)?, shards.len() - 1);
        let (mut bounds, mut begins_document) = (vec![lines.place()], true);
        while let Some(line) = lines.next_line()? {
            let shard = shards.last_mut().expect("there is always one");
            if is_sentence(line) {
                shard.sentences += 1;
                shard.bytes += line.trim().len() as u64;
                if std::mem::take(&mut begins_document) {
                    fingerprint.add("");
                }
                fingerprint.add(line.trim());
            }
            begins_document |= line.trim().is_empty();
            if shard.bytes >= bytes {
                bounds.push(lines.place());
                shards.push(Shard::default());
            }
        }
        let end = lines.place();
        bounds.push(end);
        for (shard, ends) in shards[first_shard..].iter_mut().zip(bounds.windows(2)) {
            let path = path.clone();
            shard.parts.push(Part { path, start: ends[0], end: ends[1], length: end.bytes });
        }
    }
    // A shard is an epoch, so a small rest joins the one before.
    if let [.., before, rest] = &mut shards[..]
        && rest.bytes < bytes / 2
    {
        before.parts.append(&mut rest.parts);
        before.sentences += std::mem::take(&mut rest.sentences);
    }
    shards.retain(|shard| shard.sentences > 0);
    Ok((shards, fingerprint))
}

impl Shard {
    pub fn tokenise(&self, pieces: &WordPieces) -> Result<Documents> {
        let mut documents = Tokenising::new(pieces);
        for Part { path, start, end, length } in &self.parts {
            let mut lines = Lines::at(path, *start, *length)?;
            for _ in start.lines..end.lines {
                match lines.next_line()?.map(str::trim) {
                    Some("") => documents.end_document(),
                    Some(line) if is_sentence(line) => documents.add(line.to_owned())?,
                    _ => {}
                }
            }
            if lines.place().bytes != end.bytes {
                let problem = "it has changed since the run began; add --resume to read it anew";
                return Err(Error::in_file(path, problem));
            }
            documents.end_document();
        }
        let documents = documents.finish()?;
        match documents.is_empty() {
            true => {
                Err(Error::in_file(&self.parts[0].path, "the tokenizer finds no token in the text"))
            }
            false => Ok(documents),
        }
    }
}

fn is_sentence(line: &str) -> bool {
    line.split_whitespace().nth(2).is_some()
}
