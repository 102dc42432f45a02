"""A task that needs no download: to tell a word of Python from three shuffles of its letters."""

import builtins
import keyword
import random
from typing import Any

import datasets


def dataset(**_: Any) -> datasets.DatasetDict:
    rng, documents = random.Random(0), []
    for word in sorted({*keyword.kwlist, *vars(builtins)}):
        if word.isalpha() and word.islower() and len(set(word)) > 4:
            spellings = {word}
            while len(spellings) < 4:
                spellings.add("".join(rng.sample(word, len(word))))
            order = rng.sample(sorted(spellings), 4)
            documents.append({"spellings": order, "answer": order.index(word)})
    return datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
