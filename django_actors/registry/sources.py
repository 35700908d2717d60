import sys
from typing import NamedTuple


class Source(NamedTuple):
    """One import of a module. What it registered may be replaced by another import of the same."""

    module: str
    #: Python finds a new one each time that it imports or reloads the module.
    spec: object

    @classmethod
    def of(cls, module: str) -> "Source":
        return cls(module, getattr(sys.modules.get(module), "__spec__", None))

    def is_reload_of(self, earlier: "Source | None") -> bool:
        if earlier is None:
            return False
        return self.module == earlier.module and self.spec is not earlier.spec
