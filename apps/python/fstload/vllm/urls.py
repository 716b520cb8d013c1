"""Lets vLLM's model be a URL. vLLM itself sees a local folder, which has everything but the weights."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from fstload._engine.options import Options
from fstload._errors import UsageError
from fstload._remote import RemoteModel, is_url, without_secrets

# The loader's options carry the model to each worker under this key.
REMOTE_MODEL = "remote_model"
OF_VLLM = ("enable_weights_track", REMOTE_MODEL)

# By folder, those that this process has met.
remote_models: dict[str, RemoteModel] = {}


def accept_urls() -> None:
    module: Any = import_module("vllm.engine.arg_utils")
    find_in_cache = getattr(module, "get_model_path", None)
    if find_in_cache and not hasattr(find_in_cache, "accepts_urls"):
        module.get_model_path = _passing_urls(find_in_cache)
    arguments = module.EngineArgs
    for name in ("create_engine_config", "create_model_config"):
        if not hasattr(method := getattr(arguments, name), "accepts_urls"):
            setattr(arguments, name, _accepting_urls(method))


def _passing_urls(find_in_cache: Callable[..., Any]) -> Callable[..., Any]:
    """Under HF_HUB_OFFLINE, vLLM takes hf:// and https:// for a model's name, and refuses it as malformed."""

    @wraps(find_in_cache)
    def find(model: Any, *given: Any, **named: Any) -> Any:
        return model if is_url(model) else find_in_cache(model, *given, **named)

    find.accepts_urls = True  # type: ignore[attr-defined]
    return find


def _accepting_urls(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def create(arguments: Any, *given: Any, **named: Any) -> Any:
        if str(arguments.load_format).lower() == "fst" and is_url(arguments.model):
            _replace_url(arguments)
        return method(arguments, *given, **named)

    create.accepts_urls = True  # type: ignore[attr-defined]
    return create


def _replace_url(arguments: Any) -> None:
    url, given = arguments.model, arguments.model_loader_extra_config or {}
    if arguments.revision:
        raise UsageError("--revision does not apply to a URL. Write hf://ORG/NAME@REVISION.")
    remote = RemoteModel.prepare(url, Options(given, "vLLM", OF_VLLM).opening_for(url))
    arguments.model = remote.folder
    arguments.served_model_name = arguments.served_model_name or without_secrets(url)
    if arguments.tokenizer == url:
        arguments.tokenizer = remote.folder
    given = dict(given)
    if isinstance(given.get("check"), dict):  # which names the models as the user did
        given["check"] = {remote.folder if name == url else name: it for name, it in given["check"].items()}
    if is_url(remote.url):
        given[REMOTE_MODEL] = remote_models[remote.folder] = remote
    arguments.model_loader_extra_config = given
