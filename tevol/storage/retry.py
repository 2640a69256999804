"""Retry storage requests after transient errors, and raise all other errors immediately."""

import asyncio
import errno
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import obstore
from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    GenericError,
    NotSupportedError,
    PermissionDeniedError,
)
from zarr.abc.store import Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import ObjectStore, WrapperStore

from tevol.cancellation import get_or_create_token
from tevol.errors import InputError, OutageError
from tevol.progress import set_wait_reason, wait_reasons

ROOT_KEY = "zarr.json"
DEFAULT_TIMEOUT_SECONDS = 180
_UNVERIFIED_ADDRESS_TIMEOUT_SECONDS = 10
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5
_SLOW_RESPONSE_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.25
# A network file system reports an outage with these error numbers.
_TRANSIENT_ERRNOS = {errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
_NO_HARD_LINK_ERRNOS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS}
_HTTP_STATUS_PATTERN = re.compile(r"status code: (\d\d\d)[\w ]*")
# S3's HTTP 409 for a concurrent operation is transient. Azure's 409, BlobAlreadyExists, is not.
_S3_CONFLICT_PATTERN = re.compile(r"<Code>(ConditionalRequestConflict|OperationAborted)</Code>")
_NO_RESPONSE_REASON = "no response"

# These addresses have responded before. Any other URL may be mistyped, so it has a short timeout.
reachable_addresses: set[str] = set()


def get_timeout_seconds() -> int:
    """Return the timeout of one storage request, over all attempts, from the environment."""
    timeout_text = os.environ.get("TEVOL_STORAGE_SECONDS", str(DEFAULT_TIMEOUT_SECONDS))
    if not timeout_text.isdecimal():
        raise InputError(
            f"TEVOL_STORAGE_SECONDS must be a non-negative integer, got {timeout_text!r}."
        )
    return int(timeout_text)


def describe_transient_error(error: BaseException) -> str:
    """Return a short description of `error` if a retry may succeed, and otherwise ""."""
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return os.strerror(error.errno)
    if isinstance(error, BaseError) and (conflict := _S3_CONFLICT_PATTERN.search(str(error))):
        return f"HTTP 409 {conflict[1]}"
    if not isinstance(error, GenericError):
        return ""
    message = str(error)
    if status_match := _HTTP_STATUS_PATTERN.search(message):
        status_code = int(status_match[1])
        # 408 is Request Timeout, 429 is Too Many Requests, and 501 is Not Implemented.
        is_transient = (
            status_code in (408, 429)
            or (status_code >= 500 and status_code != 501)
            or "RequestTimeout<" in message
        )
        return f"HTTP {status_match[0].partition(': ')[2].strip()}" if is_transient else ""
    if (
        "HTTP error:" not in message
        or "InvalidCertificate" in message
        or "builder error" in message
    ):
        return ""
    causes = re.findall(r'message: "([^"]+)"', message)
    return causes[-1] if causes else _NO_RESPONSE_REASON


class _RetryingRequest:
    """This holds the deadline and cancellation token of one request, over all of its attempts."""

    def __init__(self, address: str, *, allows_retry: bool) -> None:
        self._address = address
        self._allows_retry = allows_retry
        self._failure_reason = ""
        self._start_time = time.monotonic()
        self._token = get_or_create_token()

    async def send_with_retries[T](self, send_request: Callable[[], Awaitable[T]]) -> T:
        """Await `send_request()`, and retry it after transient errors until the deadline."""
        # The first attempt bypasses tenacity, which would slow down every local read.
        try:
            return await self._run_attempt(send_request)
        except (OSError, BaseError) as error:
            if not describe_transient_error(error):
                raise
        import tenacity

        # Half of each delay is random jitter, so that workers do not retry simultaneously.
        half_delay_bounds = (_INITIAL_BACKOFF_SECONDS / 2, _MAX_BACKOFF_SECONDS / 2)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: bool(describe_transient_error(error))),
            wait=tenacity.wait_exponential(*half_delay_bounds)
            + tenacity.wait_random_exponential(*half_delay_bounds),
            sleep=self._wait_before_retry,
        )
        return await retrying(self._run_attempt, send_request)

    async def _run_attempt[T](self, send_request: Callable[[], Awaitable[T]]) -> T:
        """Await `send_request()` once. After a transient error, check the deadline and re-raise."""
        try:
            if "://" in self._address:
                result = await self._await_with_deadline(send_request())
            else:
                result = await send_request()
        except (OSError, BaseError) as error:
            if reason := describe_transient_error(error):
                if _HTTP_STATUS_PATTERN.search(str(error)):
                    reachable_addresses.add(self._address)
                self._check_deadline(reason)
            raise
        reachable_addresses.add(self._address)
        set_wait_reason("storage", "")
        return result

    async def _wait_before_retry(self, seconds: float) -> None:
        """Sleep for `seconds`, and raise `OutageError` on cancellation or timeout."""
        self._check_cancellation()
        await self._await_with_deadline(asyncio.sleep(seconds))

    async def _await_with_deadline[T](self, awaitable: Awaitable[T]) -> T:
        """Await `awaitable`, polling the token and the deadline in case the server has hung."""
        task = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_INTERVAL_SECONDS))[0]:
                self._check_cancellation()
                is_slow = time.monotonic() - self._start_time > _SLOW_RESPONSE_SECONDS
                if self._failure_reason or is_slow:
                    self._check_deadline(self._failure_reason or _NO_RESPONSE_REASON)
        finally:
            task.cancel()
        return task.result()

    def _check_cancellation(self) -> None:
        """Raise `OutageError` if the request's cancellation token is cancelled.

        Raising KeyboardInterrupt instead would stop Zarr's event loop.
        """
        if self._token.is_cancelled():
            set_wait_reason("storage", "")
            raise OutageError(f"The storage request to {self._address} was cancelled.")

    def _check_deadline(self, reason: str) -> None:
        """Raise `OutageError` after the timeout, and otherwise report `reason` for the wait."""
        self._failure_reason = reason
        elapsed_seconds = time.monotonic() - self._start_time
        timeout_seconds = get_timeout_seconds()
        advice = (
            "Run the same command again once the storage is available "
            f"(TEVOL_STORAGE_SECONDS={timeout_seconds})."
        )
        if "://" in self._address and self._address not in reachable_addresses:
            timeout_seconds = min(timeout_seconds, _UNVERIFIED_ADDRESS_TIMEOUT_SECONDS)
            advice = "Check the URL, and any endpoint that is set in the environment."
        if elapsed_seconds >= timeout_seconds or not self._allows_retry:
            set_wait_reason("storage", "")
            raise OutageError(
                f"Timed out after {elapsed_seconds:.0f} s accessing {self._address}: {reason}. "
                f"{advice}"
            ) from None
        if elapsed_seconds > 1 and "storage" not in wait_reasons:
            message = f"Waiting up to {timeout_seconds} s for {self._address}: {reason}"
            set_wait_reason("storage", message)


class RetryingStore(WrapperStore[Any]):
    """This Zarr store retries each request after transient errors.

    It also has fallbacks for storage without list permission or without exclusive creation.
    """

    _supports_sync_io = False  # otherwise Zarr may bypass the asynchronous methods

    def __init__(self, store: Store, address: str, *, should_retry: bool) -> None:
        super().__init__(store)
        self._address = address
        self._should_retry = should_retry

    def __repr__(self) -> str:
        """Return the address. Zarr calls `repr` on each store, and obstore's can panic on Azure."""
        return self._address

    __str__ = __repr__

    def _with_store(self, store: Store) -> RetryingStore:
        """Wrap `store` with the same retry settings. This overrides a `WrapperStore` method."""
        return RetryingStore(store, self._address, should_retry=self._should_retry)

    async def _call_with_retries[T](self, method: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await `method(*args)`, and retry after transient errors until the storage timeout."""
        request = _RetryingRequest(self._address, allows_retry=self._should_retry)
        return await request.send_with_retries(lambda: method(*args))

    async def _call_if_key_exists[T](
        self, method: Callable[..., Awaitable[T]], key: str, *args: Any
    ) -> T | None:
        """Await `method(key, *args)`, or return None if a permission error means "not found".

        S3 reports a missing key as "access denied" to a client without list permission.
        """
        try:
            return await self._call_with_retries(method, key, *args)
        except PermissionDeniedError:
            if (
                key == ROOT_KEY
                or not await self.exists(ROOT_KEY)
                or await self._has_list_permission()
            ):
                raise
            return None

    async def _has_list_permission(self) -> bool:
        """Return whether a request to list the root of the store succeeds."""
        try:
            await self._call_with_retries(self._list_names, "")
        except BaseError:
            return False
        return True

    async def _list_names(self, prefix: str) -> list[str]:
        """List the keys and directories directly under `prefix`, in a single attempt."""
        return [entry_name async for entry_name in self._store.list_dir(prefix)]

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: Any = None
    ) -> Buffer | None:
        return await self._call_if_key_exists(self._store.get, key, prototype, byte_range)

    async def exists(self, key: str) -> bool:
        return bool(await self._call_if_key_exists(self._store.exists, key))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for entry_name in await self._call_with_retries(self._list_names, prefix):
            yield entry_name

    async def set(self, key: str, value: Buffer) -> None:
        await self._call_with_retries(self._store.set, key, value)

    async def delete(self, key: str) -> None:
        await self._call_with_retries(self._store.delete, key)

    async def _create_key(self, key: str, value: Buffer) -> None:
        """Write `value` to `key` unless the key exists, and raise on a transient conflict.

        Zarr's own method treats every HTTP 409 as "already exists", including a transient one.
        """
        if not isinstance(self._store, ObjectStore):
            await self._store.set_if_not_exists(key, value)
            return
        self._check_writable()
        try:
            await obstore.put_async(self._store.store, key, value.as_buffer_like(), mode="create")
        except AlreadyExistsError as error:
            if describe_transient_error(error):
                raise

    async def set_if_not_exists(self, key: str, value: Buffer) -> None:
        """Write `key` unless it exists, atomically if the storage supports that.

        Otherwise two concurrent writers may both succeed, and the chunk tags detect the conflict.
        """
        try:
            await self._call_with_retries(self._create_key, key, value)
        except (OSError, BaseError) as error:
            is_unsupported = isinstance(error, NotSupportedError) or "code: 501" in str(error)
            if not (is_unsupported or getattr(error, "errno", None) in _NO_HARD_LINK_ERRNOS):
                raise
            if not await self.exists(key):
                await self.set(key, value)
