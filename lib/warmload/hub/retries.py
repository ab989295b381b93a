"""Asking the hub again when that may help, and saying why when it does not.

No message quotes the client's errors, nor keeps them as its cause: they can hold a token or a signed address.
"""

import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from ..common.console import hub_logger
from ..common.errors import CheckpointError
from .names import HubName

Result = TypeVar("Result")

MAX_TRIES = 7
MAX_WAIT_SECONDS = 600  # In all, for one request. The hub counts requests in windows of five minutes.
FIRST_WAIT_SECONDS = 1.0

_TRIES_WITHOUT_CONNECTION = 2
_HTTP_LIBRARIES = ("requests", "urllib3", "httpx", "httpcore", "h11")


class InterruptedTransferError(Exception):
    """The server ended a download early."""


class GivenUpError(CheckpointError):
    """The hub stayed busy or out of reach, whoever was asking."""


def with_retries(name: HubName, request: Callable[[], Result], progress: Callable[[], int] = lambda: 0) -> Result:
    """Makes a request until it succeeds. Whenever `progress` has grown, the count of tries starts again."""
    if constants.HF_HUB_OFFLINE:
        raise CheckpointError(
            f"{name} is not in the hub cache, and HF_HUB_OFFLINE forbids downloads. Unset it, or download the model."
        )
    tries, waited, reached = 0, 0.0, progress()
    while True:
        try:
            return request()
        except UnicodeEncodeError:
            refusal: CheckpointError | None = CheckpointError(
                "The hub's token holds a character that cannot be sent, perhaps an invisible one. Copy it again."
            )
        except Exception as error:
            response = getattr(error, "response", None)
            status: int | None = getattr(response, "status_code", None)
            if not _is_from_client(error, status):
                raise
            refusal = _refusal(name, error, status) if status and not is_temporary(status) else None
        if refusal is not None:
            raise refusal
        if progress() > reached:
            tries, waited, reached = 0, 0.0, progress()
        tries += 1
        stated = _stated_wait(response.headers, status) if response is not None else None
        # Some spread, so that workers on many machines do not come back together.
        wait = FIRST_WAIT_SECONDS * 2 ** (tries - 1) if stated is None else stated
        wait += random.uniform(0, FIRST_WAIT_SECONDS / 2)
        allowed_tries = MAX_TRIES if status or reached else _TRIES_WITHOUT_CONNECTION
        if tries >= allowed_tries or waited + wait > MAX_WAIT_SECONDS:
            raise _given_up(name, status, stated)
        answer = f"answered {status}" if status else "did not answer"
        hub_logger.warning("The hub %s for %s. Trying again in %.0f s.", answer, name, wait)
        time.sleep(wait)
        waited += wait


def _is_from_client(error: Exception, status: int | None) -> bool:
    is_transport = type(error).__module__.startswith(_HTTP_LIBRARIES)
    return bool(status) or is_transport or isinstance(error, ConnectionError | TimeoutError | InterruptedTransferError)


def is_temporary(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _stated_wait(headers: Mapping[str, Any], status: int | None) -> float | None:
    """From Retry-After, in seconds or as a date, or from the hub's own header: `"resolvers";r=0;t=55`."""
    waits = []
    if (text := headers.get("Retry-After", "").strip()) and re.fullmatch(r"\d+(\.\d+)?", text):
        waits.append(float(text))
    elif text:
        with suppress(ValueError, TypeError):
            waits.append(max(0, parsedate_to_datetime(text).timestamp() - time.time()))
    if status == 429 and (match := re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))):
        waits.append(float(match[1]))
    return max(waits, default=None)


def _refusal(name: HubName, error: Exception, status: int) -> CheckpointError:
    if isinstance(error, GatedRepoError):
        return CheckpointError(
            f"{name} is gated. Accept its terms on its page, then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, RevisionNotFoundError):
        return CheckpointError(f"The repository {name.repo} has no revision {name.revision}. Check its spelling.")
    if isinstance(error, RepositoryNotFoundError):
        return CheckpointError(
            f"The repository {name.repo} was not found. Check its spelling. If it is private, log in or set HF_TOKEN."
        )
    if status == 404:
        return CheckpointError(f"{name} was not found: the repository has no such file. Check its spelling.")
    return CheckpointError(
        f"The hub refused {name} with HTTP {status}. Check that your token is valid and may read it."
    )


def _given_up(name: HubName, status: int | None, stated: float | None) -> GivenUpError:
    if status == 429:
        when = f"in {stated:.0f} s" if stated else "later"
        return GivenUpError(
            f"The hub is limiting requests (HTTP 429), so {name} was not downloaded. Try again {when}. "
            "Logging in raises the limit."
        )
    if status:
        return GivenUpError(f"The hub keeps failing with HTTP {status}, so {name} was not downloaded. Try again later.")
    return GivenUpError(
        f"{name} is not in the hub cache, and the hub cannot be reached. This machine may be offline: check its "
        "connection and proxy. A download that has begun goes on from where it stopped."
    )
