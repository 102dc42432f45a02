"""`preprocess` against `datasets.map`, its memory on ten times the data, and the loader's speed.

python benchmarks/preprocess.py TEXT_FILE SCRATCH_FOLDER
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

LENGTH = 2048


def write_corpus(text: str, path: Path, megabytes: int) -> None:
    """Documents of 1 to 60 of the text's paragraphs, drawn at random."""
    paragraphs, rng = text.split("\n\n"), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 10**6:
            document = "\n\n".join(rng.choices(paragraphs, k=rng.randint(1, 60)))
            file.write(json.dumps({"text": document}, ensure_ascii=False) + "\n")


def write_code(path: Path, megabytes: int) -> None:
    """The installed Python files, each once. Their words repeat far less."""
    with path.open("w", encoding="utf-8") as file:
        for source in sorted(Path(psutil.__file__).parents[1].rglob("*.py")):
            if file.tell() < megabytes * 10**6 and source.stat().st_size < 10**6:
                file.write(json.dumps({"text": source.read_text("utf-8", "replace")}, ensure_ascii=False) + "\n")


def datasets_map(source: str, tokenizer_name: str, cache: str, processes: int) -> None:
    """It only tokenizes: it neither repairs, packs nor compresses."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    data = datasets.load_dataset("json", data_files=source, split="train", cache_dir=cache)
    data.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False),
        batched=True,
        num_proc=processes,
        remove_columns=["text"],
    )


def measured(command: list[str]) -> str:
    start, largest, total = time.perf_counter(), 0, 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            sizes = [each.memory_info().rss for each in (process, *process.children(recursive=True))]
            largest, total = max(largest, *sizes), max(total, sum(sizes))
        except psutil.Error:
            pass
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"This failed: {' '.join(command)}")
    memory = f"peak RSS {largest / 1e6:5.0f} MB, of all processes {total / 1e6:5.0f} MB"
    return f"{time.perf_counter() - start:6.1f} s, {memory}"


def loader_speed(folder: Path, **options: object) -> str:
    from lightning_wse.data import GptHDF5DataProcessor

    loader = GptHDF5DataProcessor(data_dir=folder, batch_size=32, **options).create_dataloader()
    start, tokens = time.perf_counter(), 0
    for batch in loader:
        tokens += batch["input_ids"].numel()
        if time.perf_counter() - start > 5:
            break
    return f"{tokens / (time.perf_counter() - start) / 1e6:.1f}M tokens a second"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--pairs", type=int, default=1)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return datasets_map(str(args.text), args.tokenizer, str(args.scratch), args.processes)
    args.scratch.mkdir(parents=True, exist_ok=True)
    common = ["--tokenizer", args.tokenizer, "--processes", str(args.processes)]

    def ours(name: str, out: str, *options: str) -> str:
        paths = ["--source", str(args.scratch / f"{name}.jsonl"), "-o", str(args.scratch / out), "--overwrite"]
        return measured([sys.executable, "-m", "lightning_wse", "preprocess", *common, *paths, "--shuffle", *options])

    def theirs(name: str) -> str:
        cache = args.scratch / "datasets"
        result = measured(
            [sys.executable, __file__, str(args.scratch / f"{name}.jsonl"), str(cache), "--peer", *common]
        )
        shutil.rmtree(cache)
        return result

    text = args.text.read_text(encoding="utf-8")
    # Typeset apostrophes, as text from the web has, give the repair work to do.
    for name, content, size in (("20", text, 20), ("200", text, 200), ("typeset", text.replace("'", "\u2019"), 200)):
        write_corpus(content, args.scratch / f"{name}.jsonl", size)
    write_code(args.scratch / "code20.jsonl", 20)
    write_code(args.scratch / "code.jsonl", 200)
    print("preprocess    20 MB     code", ours("code20", "out"), flush=True)
    print("preprocess    20 MB         ", ours("20", "short", "--max_seq_length", "128"), flush=True)
    print("preprocess    20 MB         ", ours("20", "out"), flush=True)
    for name in ("code", "typeset", *["200"] * args.pairs):
        size = f"{(args.scratch / f'{name}.jsonl').stat().st_size / 1e6:.0f} MB {name:>8}"
        print(f"preprocess   {size}", ours(name, "out"), flush=True)
        print(f"datasets.map {size}", theirs(name), flush=True)
    for length, folder in ((LENGTH, "out"), (128, "short")):
        for shuffle in (False, True):
            print(f"loader, length {length}, shuffle {shuffle}:", loader_speed(args.scratch / folder, shuffle=shuffle))


if __name__ == "__main__":
    main()
