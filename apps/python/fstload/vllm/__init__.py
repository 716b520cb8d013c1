"""`vllm serve MODEL --load-format fst`. vLLM finds `register` among the installed packages' entry points."""

from typing import Any


def register() -> None:
    """Every vLLM process calls this, whatever its format. So all that can cost or fail is left for later."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    from fstload.vllm.headers import show_packed_headers
    from fstload.vllm.urls import accept_urls

    class Fst(BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            from fstload.vllm.versions import require_fit

            require_fit()
            from fstload.vllm.loader import FstLoader

            return FstLoader(load_config)

    register_model_loader("fst")(Fst)
    show_packed_headers()
    accept_urls()
