"""The hookbus adapter and logger for both `lightning.pytorch` and `pytorch_lightning`."""

from typing import TYPE_CHECKING, Any

from hookbus_lightning.adapter import LightningAdapter

if TYPE_CHECKING:
    from hookbus_lightning.logger import HookbusLogger
else:

    def __getattr__(name: str) -> Any:
        # The logger imports both namespaces, which a wrapped trainer has no need of.
        if name != "HookbusLogger":
            raise AttributeError(f"module 'hookbus_lightning' has no attribute {name!r}")
        from hookbus_lightning.logger import HookbusLogger

        return HookbusLogger


__all__ = ["HookbusLogger", "LightningAdapter"]
