"""A logger that remembers, and a model with the awkward kinds of weight."""

import torch
from harness import Task, batches, train
from torch import nn
from zoo import VOCABULARY

from lightning_wse.loggers import Logger


class Memory(Logger):
    def __init__(self):
        super().__init__()
        self.steps = {}

    def log_metrics(self, metrics, step=None):
        self.steps.setdefault(step, {}).update(metrics)

    def having(self, word):
        found = {step: {tag: each for tag, each in tags.items() if word in tag} for step, tags in self.steps.items()}
        return {step: tags for step, tags in found.items() if tags}


class Stack(nn.Module):
    """Its output layer is tied, one layer is never used and one bias is frozen."""

    def __init__(self, width=96, vocabulary=VOCABULARY, unused=True):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(2))
        self.spare = nn.Linear(width, 7) if unused else None
        self.lm_head = nn.Linear(width, vocabulary)
        self.lm_head.weight = self.embedding.weight
        self.lm_head.bias.requires_grad_(False)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.cross_entropy(self.lm_head(hidden).flatten(0, 1).float(), tokens.roll(1, 1).flatten())


def stack_task():
    return Task(Stack)


def logged(path, callbacks, build=stack_task, count=3, **options):
    """The module after a fit, and what was logged."""
    memory = Memory()
    options = {"log_every_n_steps": 1, "data": batches(count), **options}
    return train(path, build, callbacks=callbacks, logger=memory, **options), memory


def norm(tensors):
    return torch.cat([each.detach().to_dense().flatten().double() for each in tensors]).norm().float()
