"""A user's read hooks, tokenizer and token generator."""

import os
import signal
import time

import numpy as np


def regions(example, weights=None):
    prompt = {
        "type": "prompt",
        "content": [{"passage": example["passage"]}, {"note": " (draft)"}, {"question": " why"}],
    }
    answer = {"type": "completion", "content": [{"answer": " the sea"}, {"source": " book"}]}
    return [prompt, answer | ({"semantic_loss_weight": weights} if weights else {})]


def fatal(example):
    """Kills the whole run at the record that `KILL_AT` names, and notes each record that it sees."""
    with open("seen.txt", "a") as seen:
        seen.write(f"{example['text'].split()[-1]}\n")
    if at := os.environ.get("KILL_AT"):
        time.sleep(0.01)
        if example["text"].endswith(f" {at}."):
            os.kill(os.getpgid(0), signal.SIGKILL)
    return [{"content": [{"text": example["text"]}]}]


class Bytes:
    eos_id, vocab_size = 256, 257

    def __init__(self, shift=0):
        self.shift = shift

    def encode(self, text):
        return [byte + self.shift for byte in text.encode()]


class Lengths:
    def __init__(self, params, tokenizer, eos_id, pad_id):
        self.tokenizer, self.factor = tokenizer, params["dataset"]["factor"]

    def encode(self, turns):
        length = len(self.tokenizer.encode(turns[0]["content"][0]["text"]))
        return {"data": np.full((1, 3, 4), length * self.factor), "extra": [[length]]}, {}
