"""Binds a primitive with the parameters that a trace recorded."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_MISSING = re.compile(r"missing \d+ required keyword-only arguments?: (.*)")


def bind(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Fills in None for what the user's own `bind` left out.

    JAX asks for some parameters, like `out_sharding`, only under a mesh, and declares none.
    """
    try:
        return primitive.bind(*args, **params)
    except TypeError as error:
        if not (missing := _MISSING.search(str(error))):
            raise
    return primitive.bind(*args, **{**dict.fromkeys(re.findall(r"\w+(?=')", missing[1])), **params})
