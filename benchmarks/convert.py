"""Peak RSS and time of `checkpoint convert`, and of a start from Hugging Face, against the size of the model.

python benchmarks/convert.py FOLDER [--layers 8 32]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAKE = """
import sys, transformers
config = transformers.LlamaConfig(
    hidden_size=1024, intermediate_size=2816, num_attention_heads=16, vocab_size=8192,
    num_hidden_layers=int(sys.argv[1]),
)
transformers.LlamaForCausalLM(config).save_pretrained("hf", max_shard_size="1GB")
"""
START = """
import sys, lightning, lightning_wse
strategy = lightning_wse.WSEStrategy(memoryx="disk", memoryx_dir=".")
with lightning.Trainer(strategy=strategy, accelerator="cpu", logger=False).init_module():
    lightning_wse.models.PretrainedLanguageModel(pretrained="hf", implementation=sys.argv[1])
"""
CHECKPOINT = ["-m", "lightning_wse", "checkpoint"]
STEPS = {
    "info, which reads no weight": [*CHECKPOINT, "info", "hf"],
    "Hugging Face to .mdl": [*CHECKPOINT, "convert", "hf", "a.mdl"],
    "Hugging Face to .ckpt": [*CHECKPOINT, "convert", "hf", "a.ckpt"],
    ".mdl to .ckpt": [*CHECKPOINT, "convert", "a.mdl", "a.ckpt", "--force"],
    ".ckpt to .mdl": [*CHECKPOINT, "convert", "a.ckpt", "a.mdl", "--force"],
    ".mdl to Hugging Face": [*CHECKPOINT, "convert", "a.mdl", "back"],
    ".ckpt to Hugging Face": [*CHECKPOINT, "convert", "a.ckpt", "back", "--force"],
    "diff": [*CHECKPOINT, "diff", "hf", "a.ckpt"],
    "start on the disk tier, native": ["-c", START, "native"],
    "start on the disk tier, transformers": ["-c", START, "transformers"],
}


def measure(arguments: list[str], folder: str) -> str:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="On a disk with room for five copies of the model.")
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32])
    options = parser.parse_args()
    for layers in options.layers:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            measure(["-c", MAKE, str(layers)], folder)
            size = sum(each.stat().st_size for each in Path(folder).glob("hf/*.safetensors"))
            print(f"{layers} layers, {size / 1e9:.2f} GB")
            for name, arguments in STEPS.items():
                print(f"  {name}: {measure(arguments, folder)}", flush=True)


if __name__ == "__main__":
    main()
