import json
import math

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks, rank

from lightning_wse.models import Gpt2Model
from lightning_wse.models._token_bytes import read_token_bytes

LENGTHS = [0, 1, 2, 3, 4, 1]


def model(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 6, "hidden_size": 8, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 8}
    return Gpt2Model(**sizes, initializer_range=0.3, **options)


def rows(part=slice(None)):
    ids, labels, mask = torch.randint(6, (3, 40, 50), generator=torch.Generator().manual_seed(1))[:, part]
    return {"input_ids": ids, "labels": labels, "attention_mask": mask % 2}


def computed(module):
    return {name: metric.compute().item() for name, metric in module.eval_metrics().items()}


def expected(module):
    batch = rows()
    kept = batch["attention_mask"] == 1
    logits, labels = module.model.logits(batch["input_ids"])[kept].float(), batch["labels"][kept]
    nats = F.cross_entropy(logits, labels, reduction="sum").item()
    return {
        "eval/lm_perplexity": math.exp(nats / len(labels)),
        "eval/accuracy": (logits.argmax(-1) == labels).float().mean().item(),
        "eval/bits_per_byte": nats / math.log(2) / sum(LENGTHS[label] for label in labels),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_metrics_cover_the_batches_of_eval_mode_and_ignore_the_loss_weight(dtype):
    module = model(token_bytes=LENGTHS, loss_scaling="batch_size", loss_weight=0.1)
    names = list(module.state_dict())
    module(rows(slice(5)))
    module.to(dtype).eval()
    with torch.inference_mode():
        module(rows(slice(7)))
    module(rows(slice(7, None)))
    assert computed(module) == pytest.approx(expected(module), rel=1e-5 if dtype is torch.float32 else 2e-3)
    assert list(module.state_dict()) == names


def test_metrics_can_be_turned_off():
    assert list(model().eval_metrics()) == ["eval/lm_perplexity", "eval/accuracy"]
    assert model(compute_eval_metrics=False).eval_metrics() == {}


def evaluate_a_share():
    torch.distributed.init_process_group("gloo", rank=rank(), world_size=2)
    module = model(token_bytes=LENGTHS).eval()
    module(rows(slice(7, None) if rank() else slice(7)))
    return computed(module)


def test_metrics_are_summed_over_ranks():
    assert on_ranks(evaluate_a_share) == [pytest.approx(expected(model().eval()), rel=1e-5)] * 2


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_the_token_lengths_of_a_tokenizer_add_up_to_its_text(tmp_path, kind):
    tokenizers = pytest.importorskip("tokenizers")
    text = " naïve café, 東京 and a naïve cat"
    tokenizer = (
        tokenizers.ByteLevelBPETokenizer() if kind == "byte-level" else tokenizers.SentencePieceUnigramTokenizer()
    )
    tokenizer.train_from_iterator([text] * 3, vocab_size=280, show_progress=False, special_tokens=["<eos>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lengths = read_token_bytes(str(tmp_path), 300)
    assert sum(lengths[index] for index in tokenizer.encode(text + "<eos>").ids) == len(text.encode())


def test_a_tokenizer_file_is_read_on_the_first_pass(tmp_path):
    path = tmp_path / "tokenizer.json"
    module = model(token_bytes=str(path))
    with pytest.raises(ValueError, match="token_bytes: there is no file"):
        module(rows())
    for content, message in [("{", "not the tokenizer.json"), ('{"model": {"vocab": {"a": 6}}}', "the id 6")]:
        path.write_text(content)
        with pytest.raises(ValueError, match=message):
            module(rows())
    path.write_text(json.dumps({"model": {"vocab": {"<0x0A>": 1, "é": 2, "\u2581ab": 3, "😀": 4, "a": 5}}}))
    module.eval()(rows())
    assert computed(module) == pytest.approx(expected(module), rel=1e-5)
