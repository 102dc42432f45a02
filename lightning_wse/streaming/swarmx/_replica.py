"""One rank's part in data-parallel training."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_wse.streaming import _torch
from lightning_wse.streaming._link import Link
from lightning_wse.streaming._optimizer import parameters_of, steps_in_pieces
from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._parameters import Parameters
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import is_plain
from lightning_wse.streaming.swarmx._averaging import Averager
from lightning_wse.streaming.swarmx._broadcast import broadcast_buffers, broadcast_weights, check_same_model
from lightning_wse.streaming.swarmx._groups import Groups
from lightning_wse.streaming.swarmx._loans import Loans
from lightning_wse.streaming.swarmx._reduction import Reduction
from lightning_wse.streaming.swarmx._sharing import Sharing
from lightning_wse.streaming.swarmx._write_guard import WriteGuard

_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class Replica:
    """Lasts one run. Every method is collective."""

    def __init__(
        self, groups: Groups, module: Module, store: Store, pager: Pager, link: Link | None, parameters: Parameters
    ) -> None:
        self.loans = Loans(store, pager)
        self._groups = groups
        self._module = module
        self._store = store
        self._pager = pager
        self._may_compile = link is None
        self._guard = WriteGuard(self.loans.end)
        self._sharing = Sharing(groups.node, self.loans, self._guard)
        averager = Averager(groups.gradients, store, pager, link)
        self._reduction = Reduction(groups.everyone, averager, parameters)
        self._split: list[Optimizer] = []
        self._whole: list[Optimizer] = []
        check_same_model(
            groups.everyone, [*self._named(module.named_parameters()), *self._named(module.named_buffers())]
        )

    def _named(self, tensors: Iterator[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        # DDP's own mark for tensors that are meant to differ between ranks.
        ignored = set(getattr(self._module, "_ddp_params_and_buffers_to_ignore", ()))
        return [(name, tensor) for name, tensor in tensors if name not in ignored]

    def _parameters(self) -> list[Tensor]:
        return [parameter for _, parameter in self._named(self._module.named_parameters())]

    def _shareable(self) -> list[Tensor]:
        # An optimizer that may look at all its parameters at once has to step on every rank.
        private = {id(parameter) for optimizer in self._whole for parameter in parameters_of(optimizer)}
        return [each for each in self._parameters() if is_plain(each) and id(each) not in private]

    def plan(self, optimizers: Sequence[Optimizer]) -> set[int]:
        """Learn of optimizers. Returns the ids of the parameters that other ranks will hold, with their state."""
        for optimizer in optimizers:
            if not any(optimizer is known for known in (*self._split, *self._whole)):
                (self._split if steps_in_pieces(optimizer) else self._whole).append(optimizer)
        shareable, owners = self._shareable(), self._sharing.owners
        owners.assign(shareable, self._split)
        return {id(parameter) for parameter in shareable if owners[parameter] != self._groups.node.rank}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._reduction.close)
            stack.callback(self.loans.close)
            with _torch.unobserved(), torch.no_grad():
                broadcast_weights(self._groups.everyone, self._parameters(), self._store, self._pager)
            self.broadcast_buffers()
            if self._groups.node.size > 1:
                stack.enter_context(self._guard.installed())
                stack.enter_context(_torch.before_compiling(self._take_own_weights))
            self.reconcile()
            yield

    def _take_own_weights(self) -> None:
        """Compiled kernels write memory out of the guard's sight."""
        self.loans.end(self._module.parameters())

    def _keep_from_compiled_code(self) -> None:
        if self._may_compile and _torch.has_compiled():
            self._take_own_weights()

    def broadcast_buffers(self) -> None:
        with _torch.unobserved():
            broadcast_buffers(buffer for _, buffer in self._named(self._module.named_buffers()))

    def reconcile(self) -> None:
        if self._groups.node.size > 1:
            self._sharing.reconcile(self._shareable(), self._split)
            self._keep_from_compiled_code()

    def update(self, optimizer: Optimizer, run: Callable[[set[int]], None]) -> None:
        """``run`` steps every parameter but those whose ids it is given."""
        if self._groups.node.size == 1:
            run(set())
            return
        self._sharing.reconcile(self._shareable(), self._split, self._reduction.unaveraged(parameters_of(optimizer)))
        self._sharing.update(optimizer, self._split, run)
        self._keep_from_compiled_code()

    def averaging(self) -> contextlib.AbstractContextManager[None]:
        """Each backward pass meanwhile ends with averaged gradients, which the code after it may read."""
        parameters = [parameter for parameter in self._parameters() if parameter.numel()]
        tables = (each for each in self._module.modules() if isinstance(each, _TABLES) and each.sparse)
        irregular = {id(table.weight) for table in tables} | {id(each) for each in parameters if not is_plain(each)}
        return _torch.around_backward(lambda: self._reduction.averaging(parameters, irregular))
