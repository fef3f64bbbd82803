//! Checks stepwise decoding with kept state against PyTorch and against teacher forcing.

use baton_runtime::{Error, Pipeline};
use baton_stages::gnmt::{self, Beam, Config, END, Pair, Translation};
use tch::{Kind, Tensor};

use super::model::{VARIANTS, config, expected, pairs, pipeline, sentences};
use crate::support::assert_close;

fn sources() -> Vec<Vec<u32>> {
    pairs().into_iter().map(|[source, _]| source).collect()
}

fn translate(
    pipeline: &mut Pipeline,
    config: &Config,
    micro_batches: &[&[Vec<u32>]],
    beam: Beam,
) -> Vec<Translation> {
    gnmt::translate(pipeline, config, micro_batches, beam, || Ok::<_, Error>(())).unwrap()
}

fn with_mark(translation: &Translation) -> Vec<u32> {
    translation.tokens.iter().copied().chain(translation.has_ended.then_some(END)).collect()
}

#[test]
fn every_beam_finds_what_pytorch_finds_however_the_sources_are_batched() {
    let (sources, mut endings) = (sources(), Vec::new());
    for search in sentences()["searches"].as_array().unwrap() {
        let variant = search["attention"].as_str().unwrap();
        let width = search["width"].as_u64().unwrap() as usize;
        let beam = Beam { width, length_penalty: search["length_penalty"].as_f64().unwrap() };
        let best: Vec<Vec<u32>> = serde_json::from_value(search["tokens"].clone()).unwrap();
        let config = config(variant);
        let mut pipeline = pipeline(&config, Kind::Float);
        for rows in [1, 3, 7] {
            let found =
                translate(&mut pipeline, &config, &sources.chunks(rows).collect::<Vec<_>>(), beam);
            assert_eq!(found.iter().map(with_mark).collect::<Vec<_>>(), best, "{variant} {beam:?}");
            let totals: Vec<_> = found.iter().map(|one| one.log_probability).collect();
            let expected = expected(&format!("{variant}/beam/{width}"));
            assert_close(&Tensor::from_slice(&totals), &expected, "totals");
            endings.extend(found.iter().map(|one| one.has_ended));
        }
    }
    let has_both = endings.contains(&true) && endings.contains(&false);
    assert!(has_both, "the fixtures lack a kind of ending");
}

#[test]
fn a_width_of_one_takes_the_likeliest_token_of_teacher_forcing_under_any_penalty() {
    for variant in VARIANTS {
        let (config, sources) = (config(variant), sources());
        let mut pipeline = pipeline(&config, Kind::Float);
        let greedy = translate(&mut pipeline, &config, &[&sources], Beam::GREEDY);
        let penalised = Beam { width: 1, length_penalty: 3.0 };
        assert_eq!(translate(&mut pipeline, &config, &[&sources], penalised), greedy);
        let targets = greedy.iter().map(|found| found.tokens.clone());
        let pairs: Vec<Pair> = sources.into_iter().zip(targets).map(Pair::from).collect();
        for (scored, found) in gnmt::score(&mut pipeline, &[&pairs]).unwrap().iter().zip(&greedy) {
            let tokens = with_mark(found);
            assert_eq!(scored.guesses[..tokens.len()], tokens);
            let forced = -scored.losses[..tokens.len()].iter().sum::<f32>();
            assert_close(&Tensor::from(found.log_probability), &Tensor::from(forced), "total");
        }
    }
}

#[test]
fn a_beam_that_holds_every_hypothesis_equals_exhaustive_search() {
    // A source of one piece allows six steps, each with the mark and three other tokens.
    const LIMIT: usize = 6;
    let mut targets = vec![vec![]];
    for shorter in 0.. {
        let start: Vec<u32> = targets[shorter].clone();
        if start.len() == LIMIT {
            break;
        }
        targets.extend([0, 2, 3].map(|token| [&start[..], &[token]].concat()));
    }
    let mut winners = Vec::new();
    for variant in VARIANTS {
        let mut config = config(variant);
        config.decoder.vocabulary = 4;
        let mut pipeline = pipeline(&config, Kind::Float);
        for source in [vec![4], vec![9], vec![12]] {
            let pairs: Vec<Pair> =
                targets.iter().map(|target| [source.clone(), target.clone()]).collect();
            let scored = gnmt::score(&mut pipeline, &[&pairs]).unwrap();
            for length_penalty in [0.0, 1.0, 4.0] {
                let score = |index: &usize| {
                    let (losses, length) = (&scored[*index].losses, targets[*index].len());
                    let total = -f64::from(losses.iter().take(LIMIT).sum::<f32>());
                    // The mark counts once a later step has run.
                    let counted = length + usize::from(length + 1 < LIMIT);
                    total / ((5 + counted) as f64 / 6.0).powf(length_penalty)
                };
                let best = (0..targets.len()).max_by(|a, b| score(a).total_cmp(&score(b))).unwrap();
                let beam = Beam { width: targets.len(), length_penalty };
                let found =
                    translate(&mut pipeline, &config, &[std::slice::from_ref(&source)], beam);
                assert_eq!(found[0].tokens, targets[best], "{variant} {source:?} {length_penalty}");
                winners.push(best);
            }
        }
    }
    winners.dedup();
    assert!(winners.len() > 2, "the cases are all alike: {winners:?}");
}

#[test]
fn a_search_that_was_broken_off_leaves_nothing_for_the_next() {
    let (config, sources) = (config("gnmt_v2"), sources());
    let mut pipeline = pipeline(&config, Kind::Float);
    let beam = Beam { width: 3, length_penalty: 1.0 };
    let (first, mut steps) = (translate(&mut pipeline, &config, &[&sources], beam), 0..2);
    let stop = || steps.next().map(drop).ok_or(Error::Failed("stopped".to_owned()));
    assert!(gnmt::translate(&mut pipeline, &config, &[&sources], beam, stop).is_err());
    assert_eq!(translate(&mut pipeline, &config, &[&sources], beam), first);
}
