"""For the jobs that cannot run on a cluster."""

from __future__ import annotations

from embedckpt.common.errors import RequestError
from embedckpt.operations.options import Resources


def local_only(resources: Resources | None) -> Resources:
    """The resources or their defaults. A scheduler is refused, not ignored."""
    if resources is not None and resources.scheduler is not None:
        raise RequestError(
            "this job cannot run on a cluster",
            remedy="leave out `scheduler`: only load, retrieve, convert, diff, verify and backup create take one",
        )
    return resources or Resources()
