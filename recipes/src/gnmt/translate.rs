//! Implements `baton translate`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_stages::bleu::merge_pieces;
use baton_stages::gnmt::Beam;
use baton_trainer::text::counted;
use baton_trainer::trained::{ModelSource, Trained};
use baton_trainer::{JobLoader, Outcome, Use, bad_input, text};
use clap::{Args, FromArgMatches};
use serde_json::json;
use tracing::{info, warn};

use super::NAME;
use super::architecture::Shapes;
use super::config::{GnmtConfig, MAX_BEAM_WIDTH, Mode};
use super::output::Output;
use super::task::{GnmtTask, warn_of_unknown_pieces};
use super::translator::Translator;
use crate::gnmt::parallel::{MARKS, Sentences, Vocabulary};
use crate::model::{Action, OwnCommand};

/// The lines of this many micro-batches are sorted by length, translated and written together.
const WINDOW: usize = 64;

pub const COMMAND: OwnCommand = OwnCommand {
    name: "translate",
    place: 41,
    examples: "translate reverse input.txt --beam-width 4 --out output.txt",
    arguments: Arguments::augment_args,
    action: Action::Inference(|given, loader, source| {
        run(&Arguments::from_arg_matches(given)?, loader, source)
    }),
};

/// Translate lines of text with GNMT
#[derive(Args)]
struct Arguments {
    /// A sentence on each line, cut into pieces as in training; - is standard input [default: the
    /// source_file of infer_params, else standard input]
    input: Option<PathBuf>,
    /// A new file to write [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// How many hypotheses to keep; 1 is greedy decoding [default: that of infer_params, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_BEAM_WIDTH as i64))]
    beam_width: Option<u16>,
    /// Above 0, it favours longer translations [default: that of infer_params, else 0]
    #[arg(long, value_name = "ALPHA", value_parser = parse_penalty)]
    length_penalty: Option<f64>,
    /// Join pieces that end in @@ into words
    #[arg(long)]
    merge_pieces: bool,
}

fn run(arguments: &Arguments, loader: &JobLoader, source: &ModelSource) -> Result<Outcome> {
    let trained = Trained::for_dataset(loader, source, "translate", &|_| ())?;
    let (job, ranks) = (&trained.job, &loader.session.ranks);
    let gnmt = job.model::<GnmtConfig>(NAME)?;
    let Mode { rows, data, beam } = &gnmt.inference;
    let beam = Beam {
        width: arguments.beam_width.map_or(beam.width, usize::from),
        length_penalty: arguments.length_penalty.unwrap_or(beam.length_penalty),
    };
    ranks.same(json!({"--beam-width": beam.width, "--length-penalty": beam.length_penalty}))?;
    if beam.width == 1 && arguments.length_penalty.is_some() {
        warn!("--length-penalty has no effect on a beam of 1");
    }
    job.refuse_absent(gnmt.vocabulary_files())?;
    let mut task = GnmtTask::open(job, Use::Plan)?;

    // The leader alone reads and writes, and sends the others each window's ids.
    let open = || {
        let input = input_file(arguments, &trained, gnmt)?;
        let output = Output::open(&job.session, arguments.out.as_deref())?;
        anyhow::Ok((read(input, &task.vocabularies[0], gnmt)?, output))
    };
    let opened = ranks.agree("the input", ranks.is_leader().then(open).transpose())?;
    let (sentences, mut output) =
        opened.unwrap_or_else(|| (Sentences::default(), Output::Kept(Vec::new())));
    let most = data.max_length - MARKS;
    let (lines, longest, parts, split) = ranks.on_leader("the input's size", || {
        let lengths = || (0..sentences.len()).map(|line| sentences.length_of(line));
        let parts = lengths().map(|length| length.div_ceil(most)).sum::<usize>();
        let split = lengths().filter(|&length| length > most).count();
        Ok((sentences.len(), lengths().max().unwrap_or(0).min(most), parts, split))
    })?;

    let micro_batches = job.pipeline.inference_micro_batches_per_call;
    let call =
        [parts.div_ceil(*rows).clamp(1, micro_batches), parts.next_power_of_two().min(*rows)];
    task.translation = Some((shapes(beam, call, longest), beam));
    let mut pipeline = trained.pipeline(&task)?;
    let sizes = &task.architecture.sizes;
    let translator = Translator { session: &job.session, sizes, beam, rows: *rows, micro_batches };
    let (bar, mut unfinished) = (job.session.bar("translating", 0, parts as u64), 0);
    for first in (0..lines).step_by(WINDOW * rows) {
        let window: Vec<_> = ranks.on_leader("the sentences", || {
            Ok((first..lines.min(first + WINDOW * rows)).map(|line| sentences.get(line)).collect())
        })?;
        let sources = window.iter().flat_map(|line: &Vec<u32>| line.chunks(most)).map(Vec::from);
        let translations = translator.translate(&mut pipeline, sources.collect(), &bar)?;
        unfinished += translations.iter().filter(|translation| !translation.has_ended).count();
        let mut translations = translations.into_iter();
        let text = |line: &Vec<u32>| {
            let parts = translations.by_ref().take(line.len().div_ceil(most));
            let ids: Vec<_> = parts.flat_map(|part| part.tokens).collect();
            match arguments.merge_pieces {
                true => merge_pieces(&task.vocabularies[1].decode(&ids, " ")),
                false => task.vocabularies[1].decode(&ids, &data.delimiter),
            }
        };
        let texts = window.iter().map(text).collect();
        ranks.agree("the output", bar.suspend(|| output.write(texts)))?;
    }
    drop(bar);
    if unfinished > 0 {
        let cut = counted(unfinished, "translation");
        warn!("the limit of twice the source's length cut off {cut}");
    }
    let translations = ranks.agree("the end of the output", output.finish())?;
    let out = arguments.out.as_ref().map(|out| out.display().to_string());
    Ok(Outcome {
        text: out.iter().map(|out| format!("Wrote {} to {out}", counted(lines, "line"))).collect(),
        json: json!({
            "checkpoint": trained.checkpoint(),
            "items": lines,
            "beam_width": beam.width,
            "length_penalty": beam.length_penalty,
            "split_lines": split,
            "unfinished": unfinished,
            "out": out,
            "translations": translations,
        }),
    })
}

/// Returns the file to translate, or `None` for standard input.
fn input_file<'a>(
    arguments: &'a Arguments,
    trained: &Trained,
    gnmt: &'a GnmtConfig,
) -> Result<Option<&'a Path>> {
    if let Some(given) = &arguments.input {
        return Ok((given != Path::new("-")).then_some(given.as_path()));
    }
    let named = gnmt.inference.data.files();
    let absent = trained.job.refuse_absent(named);
    absent.map_err(|error| {
        bad_input!("{error}, or name a file to translate, or - for standard input")
    })?;
    Ok(named.first().map(|(_, path)| path.as_path()))
}

fn read(input: Option<&Path>, vocabulary: &Vocabulary, gnmt: &GnmtConfig) -> Result<Sentences> {
    let (name, data) =
        (input.unwrap_or(Path::new("standard input")).display(), &gnmt.inference.data);
    info!("Reading {}", text::printable(&name));
    let sentences = Sentences::read(input, vocabulary, &data.delimiter)?;
    warn_of_unknown_pieces(&name, sentences.unknown_share());
    let mut long =
        (0..sentences.len()).filter(|&line| sentences.length_of(line) + MARKS > data.max_length);
    if let Some(first) = long.next() {
        warn!(
            "a line over the `max_length` of `infer_params` ({}) is translated in parts, which are \
             joined again. That goes for {}, from line {}",
            data.max_length,
            counted(1 + long.count(), "line"),
            first + 1
        );
    }
    Ok(sentences)
}

/// Describes the sources, and targets whose scoring weighs the decoder as a search does, for placing the
/// layers. Sizes are rounded up, so that one input's measured costs serve the next.
fn shapes(beam: Beam, [micro_batches, rows]: [usize; 2], longest: usize) -> Shapes {
    const SHORT: usize = 4;
    // For each source token the decoder takes a step, in which a few rows cost little more than one.
    let decoded = SHORT * beam.width.min(4);
    Shapes {
        micro_batches,
        rows,
        longest: [longest.next_power_of_two().max(64), beam.width],
        usual: [SHORT..=SHORT, decoded..=decoded],
    }
}

fn parse_penalty(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("give a number from 0")
}
