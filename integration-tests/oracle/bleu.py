"""Prints sacreBLEU's corpus score of each file against the references, as a JSON list.

Usage: bleu.py REFERENCES TRANSLATIONS...
"""

import json
import sys
from pathlib import Path

from sacrebleu.metrics.bleu import BLEU


def lines(file: str) -> list[str]:
    return Path(file).read_text(encoding="utf-8").removesuffix("\n").split("\n")


def main(references: str, *translations: str) -> None:
    bleu = BLEU(tokenize="none", smooth_method="none", force=True)
    scores = [bleu.corpus_score(lines(file), [lines(references)]).score for file in translations]
    print(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
