"""A pickle names each class by its module. This finds those that have moved since a release."""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# The module that a release wrote into pickles -> each name in it -> where that is now.
MOVED: dict[str, dict[str, str]] = {
    "rlnb.recording._captured": {
        "Captured": "rlnb.recording.capture:Captured",
        "_blank": "rlnb.recording.capture:_blank",
    },
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in MOVED[self.__name__]:
            raise AttributeError(name)
        return resolve_name(MOVED[self.__name__][name])


sys.modules.update({name: _FormerModule(name) for name in MOVED})
