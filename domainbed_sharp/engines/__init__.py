"""The two train loops that drive the hook."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from domainbed_sharp.engines.engine import Engine


@cache
def get_engine(name: str) -> "Engine":
    """Imports torch, and for `domainbed` the user's checkout."""
    if name == "standalone":
        from domainbed_sharp.engines.standalone.engine import Standalone

        return Standalone()
    from domainbed_sharp.engines.domainbed.checkout import find_checkout

    checkout = find_checkout()
    checkout.require_seams()
    from domainbed_sharp.engines.domainbed.engine import DomainBed

    return DomainBed(checkout)
