//! Corpus BLEU (Papineni et al., 2002) with one reference a sentence, on words as they are given:
//! no tokenising, no change of case and no smoothing.

use std::collections::HashMap;

/// The longest n-grams that count have this many words.
const ORDER: usize = 4;

/// This holds the counts of the sentences added so far.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bleu {
    /// This counts, by order, the translations' n-grams that their references have too, at most as
    /// often.
    matches: [u64; ORDER],
    /// This counts, by order, all of the translations' n-grams.
    totals: [u64; ORDER],
    reference_words: u64,
}

impl Bleu {
    /// Counts one sentence. White space separates the words.
    pub fn add(&mut self, translation: &str, reference: &str) {
        let [translation, reference] =
            [translation, reference].map(|text| text.split_whitespace().collect::<Vec<_>>());
        self.reference_words += reference.len() as u64;
        for order in 0..ORDER {
            let mut unmatched: HashMap<&[&str], u64> = HashMap::new();
            reference.windows(order + 1).for_each(|gram| *unmatched.entry(gram).or_default() += 1);
            for gram in translation.windows(order + 1) {
                self.totals[order] += 1;
                if let Some(left @ 1..) = unmatched.get_mut(gram) {
                    *left -= 1;
                    self.matches[order] += 1;
                }
            }
        }
    }

    /// Returns the score, from 0 to 100. It is 0 if the n-grams of some order have no match at all.
    pub fn score(&self) -> f64 {
        if self.matches.contains(&0) {
            return 0.0;
        }
        let log_precision = |order| (self.matches[order] as f64 / self.totals[order] as f64).ln();
        let mean = (0..ORDER).map(log_precision).sum::<f64>() / ORDER as f64;
        let log_brevity_penalty = (1.0 - self.length_ratio().recip()).min(0.0);
        100.0 * (mean + log_brevity_penalty).exp()
    }

    /// Returns the translations' words over the references'. Below 1, the score is cut for brevity.
    pub fn length_ratio(&self) -> f64 {
        self.totals[0] as f64 / self.reference_words.max(1) as f64
    }
}

/// Joins byte-pair pieces into words: a piece that ends in `@@` goes on in the next.
pub fn merge_pieces(line: &str) -> String {
    line.strip_suffix("@@").unwrap_or(line).replace("@@ ", "")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(sentences: &[(&str, &str)]) -> f64 {
        let mut bleu = Bleu::default();
        sentences.iter().for_each(|(translation, reference)| bleu.add(translation, reference));
        bleu.score()
    }

    #[test]
    fn counts_are_clipped_and_pooled_and_only_a_short_corpus_is_penalised() {
        assert_eq!(score(&[("a b  c d\r", "a b c d")]), 100.0);
        let repeats = 100.0 * (4.0 / 8.0 * 3.0 / 7.0 * 2.0 / 6.0 * 1.0 / 5.0_f64).powf(0.25);
        assert!((score(&[("a b c d a b c d", "a b c d")]) - repeats).abs() < 1e-12);
        let short = score(&[("a b c d", "a b c d"), ("", "e f")]);
        assert!((short - 100.0 * (-0.5_f64).exp()).abs() < 1e-12);
    }

    #[test]
    fn a_corpus_with_no_match_of_some_order_scores_zero() {
        assert_eq!(score(&[("a b c x d", "a b c y d")]), 0.0);
        assert_eq!(score(&[("", "a b c d")]), 0.0);
        assert_eq!(score(&[]), 0.0);
    }

    #[test]
    fn pieces_merge_into_words_even_where_the_last_is_cut_off() {
        assert_eq!(merge_pieces("Wei@@ h@@ nachten a@@b ist na@@"), "Weihnachten a@@b ist na");
    }
}
