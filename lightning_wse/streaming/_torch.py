"""Every private name of torch that the engine depends on."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

__all__ = ["OpOverload", "TorchDispatchMode", "tree_map_only"]

# Like torch.compiler.disable, but it does not import Dynamo until the function is called.
uncompiled = torch._disable_dynamo


class Wrapper(Tensor):
    """A host tensor with no memory of its own. A subclass says what each operation on it does."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped(cls, shape: Any, stride: Any, dtype: torch.dtype) -> Any:
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=torch.device("cpu"))


def has_wrapper(types: Any) -> bool:
    """A dispatch mode that then steps aside sees the operations on what is inside."""
    return any(issubclass(each, Wrapper) for each in types)


class unobserved:
    """Hide the engine's own operations from its modes, and from the user's."""

    __slots__ = ("_dispatch", "_function", "_transforms")

    def __enter__(self) -> None:
        self._function = torch._C.DisableTorchFunction()
        self._function.__enter__()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._dispatch.__enter__()
        self._transforms = torch._C._DisableFuncTorch()
        self._transforms.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._transforms.__exit__(*exception)
        self._dispatch.__exit__(*exception)
        self._function.__exit__(*exception)


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Around work that is no part of the run. Unlike in ``unobserved``, it may enter modes of its own."""
    plain_backward = _replace(torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)
    with _disable_current_modes(), without_function_modes(), plain_backward:
        yield


def before_compilation(module: torch.nn.Module) -> torch.nn.Module:
    original: torch.nn.Module = module._modules.get("_orig_mod") or module
    return original


def is_entered(mode: TorchFunctionMode) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Step out of ``torch.func``, which refuses ordinary autograd Functions."""
    return temporarily_clear_interpreter_stack() if is_in_transform() else contextlib.nullcontext()


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def holders(storage: torch.UntypedStorage) -> int:
    """The number of tensors that view ``storage``."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Give every view of ``storage`` the memory of ``other``."""
    # A storage stops being resizable once NumPy or a file holds its address, which then has to stay valid.
    if not storage.resizable():
        vars(storage).setdefault("_earlier_memory", []).append(other)
    exchange_memory(storage, other)


def exchange_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Like ``swap_memory``, for a caller who knows that nothing holds the address."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(other)
        return
    # torch 2.11 lacks that call. It swaps these seven words of StorageImpl, from the data pointer to the allocator.
    first, second = ((ctypes.c_uint64 * 7).from_address(each._cdata + 16) for each in (storage, other))
    for words, each in ((first, storage), (second, other)):
        if (each.data_ptr(), each.nbytes()) != (words[0], words[4]):
            raise RuntimeError(
                f"MemoryX cannot move tensors in this build of torch {torch.__version__}. Upgrade torch."
            )
    first[:], second[:] = list(second), list(first)


def accumulator(leaf: Tensor) -> torch.autograd.graph.Node:
    """The node that adds to a leaf's gradient. Its hooks last only while it or a graph is held."""
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf).node


@contextlib.contextmanager
def before_exports(notify: Callable[[Tensor], None]) -> Iterator[None]:
    """Tell of each tensor whose memory is about to be handed to NumPy or another library."""

    def notifying(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def export(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            notify(tensor)
            return method(tensor, *args, **kwargs)

        return export

    with (
        _replace(Tensor, "numpy", notifying(Tensor.numpy)),
        _replace(Tensor, "__dlpack__", notifying(Tensor.__dlpack__)),
    ):
        yield


@contextlib.contextmanager
def before_compiling(notify: Callable[[], None]) -> Iterator[None]:
    from torch._dynamo import callback_handler  # Slow to import.

    callback = callback_handler.register_start_callback(lambda _: notify())
    try:
        yield
    finally:
        if callback in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(callback)


def guarding_hooks() -> contextlib.AbstractContextManager[Any]:
    """By default a graph that was traced for one module is reused for a like one, whatever hooks that has."""
    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)


def has_compiled() -> bool:
    """Whether ``torch.compile`` has made any code in this process."""
    from torch._dynamo.convert_frame import output_codes

    return bool(output_codes.seen)


def gradient_hooks(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before and after a leaf's gradient is accumulated."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def register_first_hook(tensor: Tensor, hook: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Ahead of those that the user has registered."""
    earlier = dict(tensor._backward_hooks or {})
    handle = tensor.register_hook(hook)
    hooks = gradient_hooks(tensor)[0]
    for key in earlier:
        hooks[key] = hooks.pop(key)
    return handle


def is_in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def apply_to_tensors(module: torch.nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """What ``Module.to`` is made of. Metrics and recurrent layers extend it to state of their own."""
    module._apply(function)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the module itself is: by ``Module.compile``, by wrapping it, or by wrapping one of its methods."""
    methods = (getattr(module, name, None) for name in ("_compiled_call_impl", "forward", "training_step"))
    return any(
        hasattr(method, "_torchdynamo_orig_callable") and not hasattr(method, "_torchdynamo_disable")
        for method in methods
    )


def keep_scale_on_host(scaler: torch.amp.GradScaler) -> None:
    """A scaler sends its scale to the gradients' device without waiting, so the host would read it too early."""
    if scaler.is_enabled() and scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(torch.device("cpu"))


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether a GradScaler may leave the gradients scaled until the optimizer's own kernel runs."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def arguments(operation: OpOverload) -> list[Any]:
    return list(operation._schema.arguments)


def intercept(operations: list[OpOverload], kernel: Callable[..., Any]) -> object:
    """Below autograd and every mode, call ``kernel(packet, proceed, *args, **kwargs)`` while the result lives."""
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    @uncompiled
    def call(operation: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with without_function_modes():
            proceed = functools.partial(operation.redispatch, keys & below)
            return kernel(operation.overloadpacket, proceed, *args, **kwargs)

    for operation in operations:
        library.impl(operation, functools.partial(call, operation), "BackendSelect", with_keyset=True)
    return library


def newest_node() -> int:
    """Below autograd, the number of the node that will differentiate the operation in hand."""
    return torch.autograd._get_sequence_nr() - 1


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def running_node() -> int | None:
    """In a backward pass, the number of the node that is at work."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def has_replaced_step(optimizer: Optimizer) -> bool:
    """Whether anything but a scheduler's call counter is wrapped around this optimizer's ``step``."""
    step = vars(optimizer).get("step")
    if step is None:
        return False
    return not (hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step)


def bare_step(optimizer: Optimizer) -> Callable[[], Any]:
    """The optimizer's update, without its step hooks."""
    step: Any = type(optimizer).step
    return functools.partial(step.__wrapped__ if getattr(step, "hooked", False) else step, optimizer)


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    return Optimizer.profile_hook_step(step)


@contextlib.contextmanager
def replace_step(optimizer: Optimizer, step: Callable[..., Any]) -> Iterator[None]:
    """Replace one optimizer's ``step``, and keep telling its schedulers that it ran."""

    @functools.wraps(optimizer.step)
    @uncompiled
    def counted(*args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True  # type: ignore[attr-defined]
        return step(*args, **kwargs)

    counted._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    with _replace(optimizer, "step", counted):
        yield


def replace_backward(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send every backward pass through ``wrapper(run, outputs, inputs, accumulates)``, which calls ``run(inputs)``.

    torch switches a function mode off for the whole of a call that it handles, and ``backward`` is one such call.
    """
    original = torch.autograd._engine_run_backward

    @uncompiled
    def backward(outputs: Any, gradients: Any, retain: bool, graph: bool, inputs: Any, *rest: Any, **kw: Any) -> Any:
        def run(inputs: Any) -> Any:
            return original(outputs, gradients, retain, graph, inputs, *rest, **kw)

        return wrapper(run, outputs, inputs, bool(kw.get("accumulate_grad")) and not graph and not inputs)

    return _replace(torch.autograd, "_engine_run_backward", backward)


def around_backward(
    context: Callable[[], contextlib.AbstractContextManager[None]],
) -> contextlib.AbstractContextManager[None]:
    """Run in ``context()`` each backward pass that adds to ``.grad``, apart from those inside another."""
    original = torch.autograd._engine_run_backward

    def backward(*args: Any, **kwargs: Any) -> Any:
        around = context() if kwargs.get("accumulate_grad") else contextlib.nullcontext()
        with _replace(torch.autograd, "_engine_run_backward", original), around:
            return original(*args, **kwargs)

    return _replace(torch.autograd, "_engine_run_backward", backward)


def replace_module_call(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send every call of a module through ``wrapper(module, call, args, kwargs)``. Global hooks miss the keywords."""
    original = torch.nn.Module._call_impl

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(module, functools.partial(original, module), args, kwargs)

    return _replace(torch.nn.Module, "_call_impl", call)


def replace_function_apply(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send every custom autograd Function, which no mode sees, through ``wrapper(cls, apply, args, kwargs)``."""
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return wrapper(cls, super(base, cls).apply, args, kwargs)

    return _replace(base, "apply", classmethod(apply))


@contextlib.contextmanager
def saved_tensor_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """Like torch's own, but these step aside for ``torch.func.grad`` and its kin, which refuse any such hooks."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled() or autograd._top_saved_tensors_default_hooks(True):
        yield  # The caller's choice stands.
        return
    # Dynamo would trace them where it runs a part of a compiled function eagerly.
    pack, unpack = torch.compiler.disable(pack), torch.compiler.disable(unpack)
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
    disable = torch.autograd.graph.disable_saved_tensors_hooks

    @contextlib.contextmanager
    def step_aside(message: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            innermost = autograd._top_saved_tensors_default_hooks(True)
            if innermost and innermost[0] is pack:
                hooks.__exit__()
                stack.callback(hooks.__enter__)
            stack.enter_context(disable(message))
            yield

    with hooks, _replace(torch.autograd.graph, "disable_saved_tensors_hooks", step_aside):
        yield


@contextlib.contextmanager
def _replace(owner: Any, name: str, value: Any) -> Iterator[None]:
    previous = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is None:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)


def int8_product(left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices, in int32. CUDA's kernel takes over 16 rows and multiples of 8, so zeros fill them up."""
    (rows, terms), columns = left.shape, right.shape[1]
    if rows <= 16 or terms % 8 or columns % 8:
        left = torch.nn.functional.pad(left, (0, -terms % 8, 0, max(17 - rows, 0)))
        right = torch.nn.functional.pad(right.T, (0, -terms % 8, 0, -columns % 8)).T
    return torch._int_mm(left, right)[:rows, :columns]
