use std::collections::BTreeSet;
use std::fs;

use tempfile::TempDir;

use super::*;

const WORDS: u32 = 6000;
/// This is the id of `w0`.
const FIRST: u32 = 5;
const PER_SENTENCE: u32 = 5;
const PER_DOCUMENT: u32 = 12 * PER_SENTENCE;

/// Makes a vocabulary of `w0`, `w1` and so on. The texts have them in order, so an id tells its place.
fn pieces(folder: &TempDir) -> Arc<WordPieces> {
    let words: String = (0..WORDS).map(|word| format!("w{word}\r\n")).collect();
    let path = folder.path().join("vocab.txt");
    fs::write(&path, format!("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{words}")).unwrap();
    Arc::new(WordPieces::open(path.to_str().unwrap()).unwrap())
}

fn text(words: std::ops::Range<u32>) -> String {
    let word = |word: u32| match word + 1 {
        next if next % PER_DOCUMENT == 0 => format!("W{word}\n \nA Title\n"),
        next if next % PER_SENTENCE == 0 => format!("w{word}\n"),
        _ => format!("w{word} "),
    };
    words.map(word).collect()
}

fn corpus(folder: &TempDir, name: &str, contents: &[u8], shard_bytes: u64) -> Arc<Corpus> {
    let path = folder.path().join(name);
    fs::write(&path, contents).unwrap();
    Arc::new(Corpus::in_shards_of(&path, shard_bytes).unwrap())
}

fn epoch(
    corpora: &[Arc<Corpus>],
    pieces: &Arc<WordPieces>,
    number: u64,
    batch: usize,
) -> Vec<Vec<Sequence>> {
    let mix = Mix::open(corpora, pieces, Sampling::new(1, 32, 4), number, batch).unwrap();
    Arc::new(mix).updates(0, 0).map(Result::unwrap).collect()
}

/// Returns a sequence's two segments, with the masks undone.
fn segments(sequence: &Sequence) -> [Vec<u32>; 2] {
    let (mut ids, second) = (sequence.ids.clone(), sequence.second_start);
    sequence.masks.iter().for_each(|&(position, id)| ids[position] = id);
    assert_eq!([ids[0], ids[second - 1], ids[ids.len() - 1]], [2, 3, 3]);
    [&ids[1..second - 1], &ids[second..ids.len() - 1]]
        .map(|ids| ids.iter().map(|id| id - FIRST).collect())
}

#[test]
fn pairs_and_masks_follow_the_published_rules() {
    let folder = TempDir::new().unwrap();
    let corpora = [corpus(&folder, "a", text(0..WORDS).as_bytes(), SHARD_BYTES)];
    let sequences = epoch(&corpora, &pieces(&folder), 0, 1).concat();
    let (mut random, mut shown, mut seen) = (0, [0; 3], BTreeSet::new());
    for sequence in &sequences {
        let [first, second] = segments(sequence);
        let length = sequence.ids.len();
        assert!(
            length <= 32
                && [&first, &second].iter().all(|ids| ids.is_sorted_by(|a, b| a + 1 == *b))
        );
        let [last, next] = [first[first.len() - 1], second[0]];
        assert_eq!(sequence.is_random, last / PER_DOCUMENT != next / PER_DOCUMENT);
        // Only the cut to the budget leaves a gap.
        assert!(sequence.is_random || next == last + 1 || (length == 32 && next > last));
        assert_eq!(sequence.masks.len(), Sampling::new(0, 32, 4).masks_in(length));
        for &(position, id) in &sequence.masks {
            assert!(id >= FIRST);
            shown[[4, id].iter().position(|&it| it == sequence.ids[position]).unwrap_or(2)] += 1;
        }
        random += usize::from(sequence.is_random);
        seen.extend(first.into_iter().chain(second));
    }
    assert_eq!(seen.len(), WORDS as usize);
    // Half of the pairs are random, and so are all those made from one sentence.
    assert!((0.5..0.65).contains(&(random as f64 / sequences.len() as f64)), "{random}");
    for (count, share) in shown.into_iter().zip([0.8, 0.1, 0.1]) {
        assert!(
            (f64::from(count) / f64::from(shown.iter().sum::<u32>()) - share).abs() < 0.015,
            "{shown:?}"
        );
    }
}

#[test]
fn the_masked_count_rounds_halves_to_even() {
    let counts =
        [5, 10, 30, 50, 128, 512, 600].map(|tokens| Sampling::new(0, 1024, 80).masks_in(tokens));
    assert_eq!(counts, [1, 2, 4, 8, 19, 77, 80]);
}

#[test]
fn each_epoch_reads_one_shard_whatever_the_line_ends_and_encoding() {
    let (folder, clean) = (TempDir::new().unwrap(), text(0..WORDS));
    let (pieces, windows) = (pieces(&folder), format!("\u{feff}{}", clean.replace('\n', "\r\n")));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let epochs = |bytes: &[u8]| {
        let corpora = [corpus(&folder, "a", bytes, 8000)];
        assert_eq!((corpora[0].shards(), corpora[0].sentences()), (4, Some(1200)));
        (0..5).map(|number| epoch(&corpora, &pieces, number, 1).concat()).collect::<Vec<_>>()
    };
    let expected = epochs(clean.as_bytes());
    for form in [windows.as_bytes(), &windows.as_bytes()[3..], &utf16] {
        assert!(epochs(form) == expected);
    }
    let words =
        |epoch: &Vec<Sequence>| epoch.iter().flat_map(segments).flatten().collect::<BTreeSet<_>>();
    assert!(expected[..4].iter().flat_map(words).eq(0..WORDS));
    assert!(words(&expected[4]) == words(&expected[0]) && expected[4] != expected[0]);
}

#[test]
fn an_update_is_from_one_corpus_and_can_be_made_from_any_position() {
    let folder = TempDir::new().unwrap();
    let parts = [("a", 0..3000), ("b", 3000..5940), ("c", 5940..WORDS)];
    let corpora =
        parts.map(|(name, words)| corpus(&folder, name, text(words).as_bytes(), SHARD_BYTES));
    let (pieces, source) = (pieces(&folder), |one: &Sequence| {
        [3000, 5940].partition_point(|&end| end <= segments(one)[0][0])
    });
    let updates = epoch(&corpora, &pieces, 0, 100);
    let sources: Vec<_> = updates.iter().map(|update| source(&update[0])).collect();
    for (update, &corpus) in updates.iter().zip(&sources) {
        assert!(update.iter().all(|sequence| source(sequence) == corpus));
        assert_eq!(update.len() == 100, corpus < 2);
    }
    assert!(!sources.is_sorted() && sources.contains(&2));
    let mix = Arc::new(Mix::open(&corpora, &pieces, Sampling::new(1, 32, 4), 0, 100).unwrap());
    let rest: Vec<_> = mix.clone().updates(250, 2).flat_map(Result::unwrap).collect();
    assert!(mix.samples() == 250 + rest.len() && rest == updates.concat()[250..]);
}

#[test]
fn a_special_token_typed_in_a_text_is_plain_text_also_in_the_saved_tokenizer() {
    let folder = TempDir::new().unwrap();
    let (pieces, saved) = (pieces(&folder), folder.path().join("tokenizer.json"));
    fs::write(&saved, pieces.to_json().unwrap()).unwrap();
    for pieces in [&pieces, &WordPieces::open(folder.path().to_str().unwrap()).unwrap()] {
        assert_eq!(pieces.encode(vec!["W1 [MASK]".to_owned()]).unwrap(), [[6, 1, 1, 1]]);
    }
}

#[test]
fn a_file_that_changes_during_a_run_is_named() {
    let folder = TempDir::new().unwrap();
    let corpora = [corpus(&folder, "a", text(0..600).as_bytes(), SHARD_BYTES)];
    fs::write(folder.path().join("a"), text(0..300)).unwrap();
    let error = Mix::open(&corpora, &pieces(&folder), Sampling::new(1, 32, 4), 0, 8).err().unwrap();
    assert!(error.to_string().contains("has changed"), "{error}");
}
