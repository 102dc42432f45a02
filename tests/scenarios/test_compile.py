"""torch.compile, applied in each of the usual places."""

import contextlib

import pytest
import torch
from harness import PATHS, EvaluatedTask, assert_same, batches, make_trainer
from parity import matches_plain, plain_run
from torch._dynamo.backends.debugging import aot_eager
from zoo import LENGTH, Matrices


class Counting:
    """The aot_eager backend, which counts its graphs and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = aot_eager(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


class Quiet(EvaluatedTask):
    def guard(self):
        return contextlib.nullcontext()

    def training_step(self, tokens):
        return self(tokens)

    def on_train_batch_end(self, output, *_):
        self.losses.append(output["loss"].item())


def compiled(path, where, **settings):
    torch.compiler.reset()
    backend = Counting()
    trainer = make_trainer(PATHS[path] | settings if settings else path)
    torch.manual_seed(0)
    with trainer.init_module():
        module = given = Quiet(Matrices)
    if where == "whole":
        given = torch.compile(module, backend=backend)
    elif where == "inner":
        module.model = torch.compile(module.model, backend=backend, fullgraph=True)
    elif where == "block":
        module.model.up = torch.compile(module.model.up, backend=backend, fullgraph=True)
    elif where == "function":
        module.model.forward = torch.compile(module.model.forward, backend=backend, fullgraph=True)
    else:
        module.configure_model = lambda: module.model.compile(backend=backend, fullgraph=True)
    trainer.fit(given, batches(3))
    module.counts = backend.graphs, backend.runs
    return module


@pytest.mark.parametrize(("where", "path"), [("whole", "host"), ("whole", "disk"), ("inner", "disk")])
def test_a_cpu_runs_the_compiled_graph(where, path):
    assert matches_plain(compiled, path, where).counts == plain_run(compiled, where).counts == (1, 3)


@pytest.mark.parametrize("where", ["whole", "inner", "function", "configure_model"])
def test_the_copying_path_runs_eagerly_and_says_so(where):
    with pytest.warns(UserWarning, match="compile has no effect"):
        assert matches_plain(compiled, "copy", where).counts == (0, 0)


def test_a_graph_larger_than_the_budget_runs_eagerly_and_a_block_is_compiled():
    with pytest.warns(UserWarning, match=r"Quiet.model is compiled as a whole and has 124.9 KiB.*each of its blocks"):
        eager = compiled("disk", "inner", device_budget="100KiB")
    assert eager.counts == (0, 0)
    assert_same(eager, plain_run(compiled, "inner"))
    in_blocks = compiled("disk", "block", device_budget="100KiB")
    assert in_blocks.counts == (1, 3)
    assert in_blocks.losses == eager.losses


class Broken(torch.nn.Module):
    """After a graph break inside a loop, Dynamo runs the rest eagerly and traces whatever that calls."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(LENGTH, LENGTH) for _ in range(2))

    def forward(self, tokens):
        hidden = tokens / 100
        for layer in self.layers:
            hidden = layer(hidden)
            torch._dynamo.graph_break()
        return hidden.square().mean()


class Manual(Quiet):
    def __init__(self):
        super().__init__(Broken)
        self.automatic_optimization = False

    def training_step(self, tokens):
        self.manual_backward(loss := self(tokens))
        self.optimizers().step()
        self.optimizers().zero_grad()
        return loss


@pytest.mark.parametrize("build", [lambda: Quiet(Broken), Manual])
def test_code_that_is_compiled_only_in_part(build):
    modules = []
    for path in ("disk", "plain"):
        torch.compiler.reset()
        torch.manual_seed(0)
        modules.append(build())
        make_trainer(path).fit(torch.compile(modules[-1], backend="aot_eager"), batches(2))
    assert_same(*modules, exact=build is not Manual)  # A plain run compiles the optimizer's step too.
