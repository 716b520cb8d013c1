"""Shows an observer everything that one thread does to tensors' data, and nothing else.

A loader takes about eight views and reads about twenty attributes for each tensor that it copies. PyTorch's
Python modes would call us for each of these, which costs more than reading the tensor does. So we take a key
in PyTorch's dispatcher instead, and let the views fall through it without leaving C++.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, Protocol

import torch

from fstload._errors import UnavailableError, UsageError

# PyTorch keeps this key for libraries that put off filling tensors, and registers nothing for it itself.
_KEY_NAME = "DeferredInit"

# These touch no data themselves. Where one has to, as reshape may, it calls an operation that we do see. A
# view that is missing here is taken for a use of the data, which is slower but never wrong.
_VIEWS = {
    "_reshape_alias", "_unsafe_view", "alias", "as_strided", "chunk", "contiguous", "detach", "expand",
    "expand_as", "flatten", "movedim", "mT", "narrow", "numpy_T", "permute", "reshape", "reshape_as",
    "select", "slice", "split", "split_with_sizes", "squeeze", "swapaxes", "t", "to", "transpose", "type_as",
    "unbind", "unflatten", "unsqueeze", "view", "view_as",
}  # fmt: skip

# These hand out a tensor's memory, to a Triton kernel for example, without passing the dispatcher.
_EXPORTS = ("data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__")

# torch.tensor([a[0], b[0]]) reads its elements with these, while our key is switched off.
_CONVERSIONS = ("__bool__", "__complex__", "__float__", "__index__", "__int__")

# These may hand tensors to another thread, whose operations we don't see.
_HAND_OVERS = ((threading.Thread, "start"), (ThreadPoolExecutor, "submit"))

_CLONES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)

# Another's mode, such as the one with which vLLM counts what it reloads, must see every operation.
_dispatch_modes = torch._C._len_torch_dispatch_stack

_mark_changed = torch._C._increment_version


class Observer(Protocol):
    def take_copy(self, destination: torch.Tensor, source: torch.Tensor) -> bool:
        """Whether the observer takes over `destination.copy_(source)`, which is then not run."""

    def take_clone(self, source: torch.Tensor, keywords: dict[str, Any]) -> torch.Tensor | None:
        """The result of `source.clone(**keywords)` or `source.to(**keywords)`, if the observer makes it."""

    def before_use(self, tensor: torch.Tensor) -> None:
        """Something is about to read or write the tensor's data."""

    def before_hand_over(self) -> None:
        """From now on, any tensor may be used unseen."""


class _Watch(threading.local):
    observer: Observer | None = None


_watch = _Watch()
_one_at_a_time = threading.Lock()  # since some methods are replaced for the whole process


@contextmanager
def intercept(observer: Observer) -> Iterator[None]:
    """The observer sees this thread's operations, except those that it runs itself."""
    if _watch.observer is not None:
        raise UsageError("a load was started inside another. Let the first one end before the next starts.")
    key = _dispatch_key()
    with _one_at_a_time, _methods_watched(), torch._C._IncludeDispatchKeyGuard(key.key):
        _watch.observer = observer
        try:
            yield
        finally:
            _watch.observer = None


@contextmanager
def unobserved() -> Iterator[Observer | None]:
    """For work that is not the observed code's own. Gives the observer that is kept waiting."""
    observer, _watch.observer = _watch.observer, None
    try:
        with nullcontext() if observer is None else _dispatch_key().switched_off():
            yield observer
    finally:
        _watch.observer = observer


class _DispatchKey:
    """Our kernels. They stay registered, and cost nothing on a thread that has not switched the key on."""

    def __init__(self) -> None:
        key = torch._C._parse_dispatch_key(_KEY_NAME)
        if key is None:
            raise RuntimeError(f"it has no dispatch key {_KEY_NAME}")
        self.key = key
        self.switched_off = partial(torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(key))
        library: Callable[[str, str], Any] = torch.library.Library
        self._libraries = {"_": library("_", "IMPL")}
        # The fallback would do for all, but PyTorch fails to call it under a mode or for a tensor subclass.
        # It is left with the operations that are defined later.
        self._libraries["_"].fallback(self._run, _KEY_NAME)
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace not in self._libraries:
                self._libraries[namespace] = library(namespace, "IMPL")
            kernel: Callable[..., Any] = partial(self._run_named, qualified)
            if qualified == "aten::copy_":
                kernel = self._copy
            elif namespace == "aten" and name.partition(".")[0] in _VIEWS:
                kernel = torch.library.fallthrough_kernel
            self._libraries[namespace].m.impl(name, self.key, kernel, False)

    def _run_named(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._run(_operation_named(name), *arguments, **keywords)

    def _copy(self, destination: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
        if isinstance(source, torch.Tensor) and _offer_copy(destination, source):
            return destination
        # A copy to the meta device uses no data. vLLM rehearses each copy of a reload that way.
        with unobserved() if destination.is_meta else nullcontext():
            return self._run(torch.ops.aten.copy_.default, destination, source, non_blocking)

    def _run(self, operation: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with self.switched_off(), unobserved() as observer:
            if observer is not None:
                if operation in _CLONES and not _dispatch_modes():
                    clone = observer.take_clone(arguments[0], keywords)
                    if clone is not None:
                        return clone
                for tensor in _tensors_among((*arguments, *keywords.values())):
                    observer.before_use(tensor)
            return operation(*arguments, **keywords)


def _tensors_among(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """These are all the containers that an operation's schema can have."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from _tensors_among(value.items() if isinstance(value, dict) else value)


def _offer_copy(destination: torch.Tensor, source: torch.Tensor) -> bool:
    observer = _watch.observer
    if observer is None or _dispatch_modes():
        return False
    _watch.observer = None  # as `unobserved` does, which is too slow to run for every tensor
    try:
        taken = observer.take_copy(destination, source)
    finally:
        _watch.observer = observer
    if taken:
        _mark_changed((destination,))  # for caches that go by a tensor's version
    return taken


def _with_short_cut(method: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher's way into Python costs more than recording does, so the plainest copy_ skips it."""
    plain, has_function_mode = torch.Tensor, torch._C._is_torch_function_mode_enabled

    def copy_(destination: torch.Tensor, /, *arguments: Any, **keywords: Any) -> Any:
        if (
            len(arguments) == 1
            and type(destination) is type(arguments[0]) is plain
            and not (keywords or destination.requires_grad or has_function_mode())
            and _offer_copy(destination, arguments[0])
        ):
            return destination
        return method(destination, *arguments, **keywords)

    return copy_


@cache
def _operation_named(qualified: str) -> Any:
    namespace, _, name = qualified.partition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


@cache
def _dispatch_key() -> _DispatchKey:
    cannot = f"fst cannot record copies in PyTorch {torch.__version__}"
    # Nobody has checked that older ones show the dispatcher all that these do.
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
        raise UnavailableError(f"{cannot}. Install 2.11 or later.")
    try:
        return _DispatchKey()
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UnavailableError(
            f"{cannot}: {error}. Remove any library that uses the dispatch key {_KEY_NAME}, or upgrade fst."
        ) from error


@contextmanager
def _methods_watched() -> Iterator[None]:
    telling_of_use = partial(_telling, lambda observer, tensor: observer.before_use(tensor))
    telling_of_hand_over = partial(_telling, lambda observer, _: observer.before_hand_over())
    with ExitStack() as stack:
        stack.enter_context(_wrapped(torch.Tensor, "copy_", _with_short_cut))
        for name in filter(partial(hasattr, torch.Tensor), _EXPORTS + _CONVERSIONS):
            stack.enter_context(_wrapped(torch.Tensor, name, telling_of_use))
        for owner, name in _HAND_OVERS:
            stack.enter_context(_wrapped(owner, name, telling_of_hand_over))
        yield


def _telling(tell: Callable[[Observer, Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def call(instance: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (observer := _watch.observer) is not None:
            with unobserved():
                tell(observer, instance)
        return method(instance, *arguments, **keywords)

    return call


@contextmanager
def _wrapped(owner: type, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> Iterator[None]:
    method, is_inherited = getattr(owner, name), name not in vars(owner)
    setattr(owner, name, wrap(method))
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, method)
