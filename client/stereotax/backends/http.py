"""The HTTP connection to a service: its address and token, retries, and error responses."""

import logging
import math
import os
import random
import time
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from stereotax.home import find_own_service, get_home_directory
from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec, NotFound, Unauthorized, Unavailable
from stereotax_schemas.records.jobs import ErrorBody
from stereotax_schemas.version import VERSION, VERSION_HEADER, check_version

log = logging.getLogger("stereotax.client")

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 2.0
_RETRY_WARNING_SECONDS = 3.0
_PROBE_TIMEOUT_SECONDS = 2.0
_GATEWAY_ERRORS = (502, 503, 504)
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_JITTER = random.SystemRandom()  # does not advance the user's seeded generator


class _RetryableError(Exception):
    """The service is unreachable, as during a restart."""


class Connection:
    def __init__(
        self, url: str | None, token: str | None = None, retry_seconds: float = limits.RETRY_SECONDS
    ) -> None:
        if not retry_seconds >= 0:
            raise InvalidSpec(f"retry_seconds: {retry_seconds} is not a number of 0 or more")
        url = url or os.environ.get("STEREOTAX_URL")
        token = token or os.environ.get("STEREOTAX_TOKEN")
        self._retry_seconds = retry_seconds
        self._home_directory = get_home_directory()
        self._is_own_service = self._was_reached = not (url and token)
        self._rediscovers_url = not url
        if url and token:
            self.url = _normalize_url(url)
        else:
            self.url, owner_token = self._get_own_credentials(url)
            token = token or owner_token
        token = token.strip()
        if not (token.isascii() and token.isprintable()):
            raise Unauthorized("the token has non-ASCII or unprintable characters; copy it again")
        self._headers = {"Authorization": f"Bearer {token}"}
        # A proxy named in the environment must not see the token of a service on this machine.
        self._trust_env = not self._is_own_service and _parse_host(self.url) not in _LOOPBACK_HOSTS
        if not self._was_reached:  # lets the first request tell a restart from a wrong URL
            with suppress(httpx.RequestError):
                probe = self._client.get(f"{self.url}/v1/healthz", timeout=_PROBE_TIMEOUT_SECONDS)
                self._was_reached = VERSION_HEADER in probe.headers

    def request(
        self,
        method: str,
        path: str,
        retry_timeout: float = math.inf,
        is_deletion: bool = False,
        **options: Any,
    ) -> httpx.Response:
        """Return a successful response, or raise its error. `options` are those of httpx.

        If the service was reached before and is unreachable, retries for at most `retry_timeout`
        seconds, so the request must be idempotent. With `is_deletion`, a 404 on a retry counts as
        success, since an earlier attempt may have deleted the resource.
        """
        retry_timeout = min(retry_timeout, self._retry_seconds)
        options["headers"] = options.get("headers", {}) | self._headers
        first_failure_time, backoff, has_warned = None, _INITIAL_BACKOFF_SECONDS, False
        while True:
            try:
                response = self._send(method, path, options)
                if first_failure_time and is_deletion and response.status_code == 404:
                    return response
                return self._check_response(response)
            except _RetryableError as error:
                first_failure_time = first_failure_time or time.monotonic()
                elapsed = time.monotonic() - first_failure_time
                if not self._was_reached or elapsed >= retry_timeout:
                    duration = f" (tried for {elapsed:.0f} s)" if elapsed >= 1 else ""
                    raise Unavailable(f"{error}{duration}") from None
                if elapsed > _RETRY_WARNING_SECONDS and not has_warned:
                    has_warned = True
                    log.warning("%s; retrying for up to %.0f s", error, retry_timeout)
            time.sleep(min(backoff * _JITTER.uniform(0.5, 1), retry_timeout - elapsed))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
            if self._rediscovers_url:  # it may restart on another port
                with suppress(Unavailable):
                    self.url = self._get_own_credentials(None)[0]

    def close(self) -> None:
        """A later request reconnects, since a `Result` may download its arrays at any time."""
        if client := vars(self).pop("_client", None):
            client.close()

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(
            headers={VERSION_HEADER: VERSION},
            timeout=httpx.Timeout(limits.WAIT_SECONDS + 30, connect=10),
            trust_env=self._trust_env,
        )

    def _send(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        url = self.url
        extensions = {"trace": partial(self._check_peer, url)} if self._is_own_service else {}
        try:
            response = self._client.request(
                method, f"{url}/v1{path}", extensions=extensions, **options
            )
        except httpx.RequestError as error:
            raise _RetryableError(f"cannot reach the service at {url}: {error}") from None
        # Break the reference cycle with its stream, which keeps its content until a collection.
        response.stream = httpx.ByteStream(b"")
        return response

    def _check_response(self, response: httpx.Response) -> httpx.Response:
        if version := response.headers.get(VERSION_HEADER):
            self._was_reached = True
            check_version(version, "the server", "this client")
            if response.is_success:
                return response
        try:
            failure = ErrorBody.model_validate_json(response.content).error
        except ValidationError:
            raise (_RetryableError if response.status_code in _GATEWAY_ERRORS else Unavailable)(
                f"{self.url} did not respond as a Stereotax service "
                f"(HTTP {response.status_code}: {response.text[:200]!r})"
            ) from None
        if response.status_code == 503 and "Retry-After" in response.headers:
            raise _RetryableError(failure.message)
        raise failure.to_exception()

    def _get_own_credentials(self, url: str | None) -> tuple[str, str]:
        """The URL and owner's token of this user's service, which must be at `url` if given."""
        address = find_own_service(self._home_directory)
        if url and (address is None or _normalize_url(url) != address.url):
            hint = f"; the service that you run here is at {address.url}" if address else ""
            raise Unauthorized(f"no token for {url}: pass token=, or set STEREOTAX_TOKEN{hint}")
        if address is None:
            raise Unavailable(
                "no service of yours is running on this machine; start one with `stereotax serve "
                "--model NAME`, set STEREOTAX_URL and STEREOTAX_TOKEN, or compute in this process "
                "with stereotax.local() or `stereotax run --local`"
            )
        return address.url, address.token

    def _check_peer(self, url: str, event: str, details: object) -> None:
        """The owner's token is sent only to their service, and only while that is running."""
        # The socket is connected by now, so if the service still holds the port, it is the peer.
        if event.endswith("send_request_headers.started"):
            try:
                self._get_own_credentials(url)
            except Unauthorized:
                raise _RetryableError(f"your service at {url} has stopped") from None


def build_path(*parts: str) -> str:
    for part in parts:
        if not part.strip(".") or "/" in part:  # the URL would name another route
            raise NotFound(f"{part!r} is not an id or a name")
    return "".join(f"/{quote(part, safe='')}" for part in parts)


def _normalize_url(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/v1")


def _parse_host(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise Unavailable(f'url: "{url}" is not a URL ({error})') from None
    if parsed.scheme not in ("http", "https"):
        raise Unavailable(f'url: "{url}" must start with http:// or https://')
    return parsed.host
