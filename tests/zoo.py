"""Small models that are as unlike each other as possible. Each maps a batch of token ids to a loss."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

VOCABULARY, LENGTH, WIDTH = 100, 16, 48


def features(tokens):
    return torch.sin(tokens[..., None] * torch.arange(1, WIDTH + 1, device=tokens.device) / 7)


def error(output, tokens):
    return F.mse_loss(output.float(), features(tokens).roll(1, -1))


class MLP(nn.Sequential):
    def __init__(self, hidden=131, depth=3):
        inner = [layer for _ in range(depth) for layer in (nn.Linear(hidden, hidden), nn.GELU(), nn.Dropout(0.1))]
        super().__init__(nn.Linear(WIDTH, hidden), *inner, nn.LayerNorm(hidden), nn.Linear(hidden, WIDTH))

    def forward(self, tokens):
        return error(super().forward(features(tokens)), tokens)


class Matrices(nn.Module):
    """Only two-dimensional weights, as Muon demands."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 333, bias=False), nn.Linear(333, WIDTH, bias=False)

    def forward(self, tokens):
        return error(self.down(self.up(features(tokens)).tanh()), tokens)


class Transformers(nn.Module):
    def __init__(self, kind, **settings):
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, use_cache=False, **settings
        )
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss


LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 24, 3, padding=1, bias=False),
            nn.BatchNorm2d(24),
            nn.ReLU(inplace=True),
            nn.Conv2d(24, 40, 5, padding=2, groups=2, bias=False),
            nn.BatchNorm2d(40),
            nn.ConvTranspose2d(40, 1, 3, padding=1),
        ).to(memory_format=torch.channels_last)

    def forward(self, tokens):
        return error(self.body(features(tokens)[:, None])[:, 0], tokens)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, 40, num_layers=2, batch_first=True, bidirectional=True)
        self.cell = nn.GRUCell(80, WIDTH)

    def forward(self, tokens):
        states = [None]
        for step in self.lstm(features(tokens))[0].unbind(1):
            states.append(self.cell(step, states[-1]))
        return error(torch.stack(states[1:], 1), tokens)


class Encoder(nn.Module):
    """Its layers are deep copies, which no registration hook sees."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 400, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)

    def forward(self, tokens):
        return error(self.encoder(features(tokens)), tokens)


class Entangled(nn.Module):
    """Tied and reused weights, and weights that are read from outside their module."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, padding_idx=3)
        self.block = nn.Linear(WIDTH, WIDTH)
        self.never_called = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.table.weight
        nn.init.orthogonal_(self.never_called.weight)
        self.hidden_from_torch = [self.never_called.weight, self.block.bias]

    def forward(self, tokens):
        x = self.table(tokens) + torch.ones(WIDTH, device=next(self.parameters()).device)
        for _ in range(3):
            x = self.block(x).tanh() @ self.hidden_from_torch[0].T + self.hidden_from_torch[1]
        penalty = sum(weight.square().mean() for weight in self.parameters())
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten()) + penalty


class Experts(nn.Module):
    """Frozen weights, unused ones, and an order of use that depends on the data."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.unused = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(7))
        self.stacked = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 7)

    def forward(self, tokens):
        x = features(tokens)
        for token in tokens[0, :3].tolist():
            x = self.frozen(self.experts[token % 7](x).tanh()) @ self.stacked[token % 3]
        return error(x, tokens)


class SparseGradients(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, sparse=True)
        self.bags = nn.EmbeddingBag(VOCABULARY, WIDTH, sparse=True)

    def forward(self, tokens):
        return error(self.table(tokens) * self.bags(tokens)[:, None], tokens)


class GradientPenalty(Matrices):
    def forward(self, tokens):
        x = features(tokens).requires_grad_()
        output = self.down(self.up(x).tanh())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return error(output, tokens) + slope.square().mean()


class InnerStep(Matrices):
    """Differentiates through a gradient step on its own weights."""

    def forward(self, tokens):
        weights = [self.up.weight, self.down.weight]
        steps = torch.autograd.grad(super().forward(tokens), weights, create_graph=True)
        up, down = (weight - 0.5 * step for weight, step in zip(weights, steps, strict=True))
        return error(F.linear(F.linear(features(tokens), up).tanh(), down), tokens)


class Jacobian(Matrices):
    def forward(self, tokens):
        slope = torch.func.vmap(torch.func.jacrev(lambda x: self.down(self.up(x).tanh())))(features(tokens)[0])
        return super().forward(tokens) + slope.square().mean()


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 99), nn.Dropout(0.2), nn.SiLU(), nn.Linear(99, WIDTH)) for _ in range(4)
        )

    def forward(self, tokens):
        x = features(tokens)
        for index, block in enumerate(self.blocks):
            x = x + checkpoint(block, x, use_reentrant=bool(index % 2))
        return error(x, tokens)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.flatten(0, 1).T @ gradient.flatten(0, 1)


_product = _Product.apply


class CustomFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 7 for _ in range(4))
        self.register_buffer("mask", (torch.rand(WIDTH, WIDTH) > 0.3).float())
        self.weights[1].register_hook(lambda gradient: gradient * self.mask)

    def forward(self, tokens):
        x = features(tokens)
        for weight in self.weights:
            x = _product(x, weight).tanh()
        return error(x, tokens)


class _Adjoint(torch.autograd.Function):
    """Computes again in backward, and asks for the gradients of the weights that it was handed."""

    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.block = block
        ctx.save_for_backward(x, *weights)
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        x, *weights = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.block(x), (x, *weights), gradient, allow_unused=True)


class Adjoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(WIDTH, 99), nn.Tanh(), nn.Linear(99, WIDTH))

    def forward(self, tokens):
        return error(_Adjoint.apply(self.block, features(tokens), *self.block.parameters()), tokens)


class Siamese(MLP):
    def forward(self, tokens):
        return sum(MLP.forward(self, tokens.roll(shift, 1)) * shift for shift in (1, 2, 3))


class Binarized(nn.Module):
    """Swaps a weight's data around its use, and keeps running statistics in frozen parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv1d(LENGTH, LENGTH, 3, padding=1, bias=False) for _ in range(2))
        self.mean = nn.Parameter(torch.zeros(LENGTH), requires_grad=False)
        self.variance = nn.Parameter(torch.ones(LENGTH), requires_grad=False)

    def forward(self, tokens):
        x = F.batch_norm(self.first(features(tokens)), self.mean, self.variance, training=self.training)
        full = self.second.weight.data
        self.second.weight.data = full.sign() / 7
        x = self.second(x)
        self.second.weight.data = full
        return error(x, tokens)


class OddLayouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter((torch.randn(301, WIDTH) / 7).T)
        self.gaps = nn.Parameter((torch.randn(301, 2 * WIDTH) / 17)[:, ::2])
        flat = torch.empty(2 * WIDTH)
        self.first, self.second = (nn.Parameter(half.detach()) for half in flat.chunk(2))
        flat.normal_()  # Through an alias, after registration.
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0))
        self.wide = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
        self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.index = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

    def forward(self, tokens):
        x = (features(tokens) @ self.transposed).tanh() @ self.gaps * self.first + self.second
        x = (x * self.wide).float()[..., self.index] + (self.phase * self.phase.conj()).real
        return error(x * self.scalar + self.empty.sum(), tokens)


class Parametrized(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            parametrizations.weight_norm(nn.Linear(WIDTH, 90)),
            nn.PReLU(),
            parametrizations.spectral_norm(nn.Linear(90, WIDTH)),
        )

    def forward(self, tokens):
        return error(self.layers(features(tokens)), tokens)


class SelfEditing(nn.Module):
    """Writes to its own weights during the forward pass, in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, max_norm=3.0)
        self.student = nn.Linear(WIDTH, WIDTH)
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, tokens):
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.student.weight.data
        self.teacher.bias.data.lerp_(self.student.bias.data, 0.1)
        with torch.no_grad():
            self.student.weight.clamp_(-0.12, 0.12)
            self.student.weight[0].mul_(0.5)
            self.student.bias[1] = 0.25
            torch._foreach_add_([self.teacher.weight], [features(tokens).mean((0, 1))], alpha=0.01)
        x = self.table(tokens)
        return error(self.student(x) + self.teacher(x), tokens)


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(77), nn.ReLU(), nn.LazyLinear(WIDTH))

    def forward(self, tokens):
        return error(self.layers(features(tokens)), tokens)


MODELS = {
    "mlp": MLP,
    "llama": lambda: Transformers("llama", **LLAMA),
    "gpt2": lambda: Transformers("gpt2", n_embd=48, n_layer=2, n_head=4, n_positions=LENGTH),
    "mixtral": lambda: Transformers("mixtral", num_local_experts=4, **LLAMA | {"intermediate_size": 32}),
    "convolutions": Convolutions,
    "recurrent": Recurrent,
    "encoder": Encoder,
    "entangled": Entangled,
    "experts": Experts,
    "sparse-gradients": SparseGradients,
    "gradient-penalty": GradientPenalty,
    "inner-step": InnerStep,
    "jacobian": Jacobian,
    "recomputing": Recomputing,
    "custom-function": CustomFunction,
    "adjoint": Adjoint,
    "siamese": Siamese,
    "binarized": Binarized,
    "odd-layouts": OddLayouts,
    "parametrized": Parametrized,
    "self-editing": SelfEditing,
    "lazy": Lazy,
}
