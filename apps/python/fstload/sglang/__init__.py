"""`sglang serve MODEL --load-format fst`. SGLang finds `register` among the installed entry points."""

from typing import Any


def register() -> None:
    """Every SGLang process calls this, whatever its format. So what can cost or fail is left for later."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_load_format_choices

    add_load_format_choices(["fst"])
    HookRegistry.register(
        "sglang.srt.configs.load_config.LoadConfig._verify_load_format", _notice_fst, HookType.BEFORE
    )


def _notice_fst(load_config: Any) -> None:
    if isinstance(load_config.load_format, str) and load_config.load_format.lower() == "fst":
        from fstload.sglang.versions import require_fit

        require_fit()
        from fstload.sglang.loader import adopt

        adopt(load_config)
