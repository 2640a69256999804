"""Access a store in a local directory, or under a prefix in S3, Google Cloud Storage or Azure.

A `Location` holds only the address. Each process reads credentials from its own environment, so
they are never pickled into a task.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import obstore
from zarr.abc.store import Store
from zarr.core.buffer import cpu
from zarr.core.sync import sync
from zarr.storage import LocalStore, ObjectStore

from tevol.errors import InputError, StorageError
from tevol.storage.retry import ROOT_KEY, RetryingStore, get_timeout_seconds, reachable_addresses

StorePath = str | os.PathLike[str]

# Environment variables with these prefixes configure object storage.
STORAGE_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_")

_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SERVICE_ACCOUNT).*", re.IGNORECASE
)
# If no environment variable has a prefix of the URL's scheme, obstore requests credentials from
# the instance metadata service.
_CREDENTIAL_VARIABLE_PREFIXES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_", "AWS_SKIP_SIG"),
    "gs": ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SKIP_SIG"),
    "az": (
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_ACCESS_KEY",
        "AZURE_STORAGE_SAS_",
        "AZURE_STORAGE_TOKEN",
        "AZURE_CLIENT_SECRET",
        "AZURE_STORAGE_CLIENT_SECRET",
        "AZURE_FEDERATED_TOKEN_FILE",
        "AZURE_USE_AZURE_CLI",
        "AZURE_SKIP_SIG",
    ),
}
_GCLOUD_CREDENTIALS_PATH = "~/.config/gcloud/application_default_credentials.json"


def is_credential(variable_name: str) -> bool:
    """Return whether the environment variable `variable_name` holds a storage credential."""
    return bool(_CREDENTIAL_NAME_PATTERN.fullmatch(variable_name))


def redact_credentials(text: str) -> str:
    """Redact storage credentials in `text`, and the user info and query string of every URL."""
    for variable_name, value in os.environ.items():
        # A value of up to 3 characters would also match unrelated text.
        if is_credential(variable_name) and len(value) > 3:
            text = text.replace(value, f"<{variable_name}>")
    text = re.sub(r"://[^/\s]+@", "://<user>@", text)
    return re.sub(r"(://[^\s?]+)\?[^\s\"')]+", r"\1?<query>", text)


@dataclass(frozen=True)
class Location(os.PathLike[str]):
    """A location is the picklable address of a store, with blocking access to its keys."""

    address: str  # an absolute path or a URL, so that it resolves identically on every worker
    should_retry: bool = True  # whether requests are retried after transient errors

    @classmethod
    def from_path(cls, store: StorePath) -> Self:
        """Create a location from the path or URL `store`."""
        if not isinstance(store, str | os.PathLike):
            raise InputError(f"store must be a path or URL, got a {type(store).__name__}.")
        address = os.fspath(store)
        if re.match(r"[A-Za-z0-9]{2,}:/", address):
            return cls(_normalize_url(address))
        return cls(str(Path(address).expanduser().absolute()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Mark the address as reachable when a worker unpickles it.

        The driver has already used the address, so a connection error is an outage, not a typo.
        """
        self.__dict__.update(state)
        reachable_addresses.add(self.address)

    def __fspath__(self) -> str:
        return self.address

    def __str__(self) -> str:
        return self.address

    @property
    def local_directory(self) -> Path | None:
        """The path of the store, or None if it is in object storage."""
        return None if "://" in self.address else Path(self.address)

    @property
    def without_retries(self) -> Location:
        """The same location with retries disabled, for best-effort requests."""
        return Location(self.address, should_retry=False)

    def open_store(self, *, read_only: bool = False) -> Store:
        """Open a Zarr store that applies the retry policy, but does not tag or verify chunks."""
        store: Store
        if self.local_directory is not None:
            store = LocalStore(self.local_directory, read_only=read_only)
        else:
            storage_variables = tuple(
                (variable_name, value)
                for variable_name, value in os.environ.items()
                if variable_name.startswith(STORAGE_VARIABLE_PREFIXES)
            )
            store = ObjectStore(
                _get_object_store_client(self.address, storage_variables), read_only=read_only
            )
        return RetryingStore(store, self.address, should_retry=self.should_retry)

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert disk and service errors to a one-line `StorageError` without credentials."""
        try:
            yield
        except (OSError, obstore.exceptions.BaseError) as error:
            cause = getattr(error, "strerror", None) or _summarize_error(error)
            raise StorageError(f"{self}: a storage request failed: {cause}.") from None

    def read_key(self, key: str) -> bytes | None:
        """Read the value of `key`, or return None if it does not exist."""
        with self.translate_errors():
            value = sync(self.open_store(read_only=True).get(key, cpu.buffer_prototype))
        return None if value is None else value.to_bytes()

    def write_key(self, key: str, value: bytes, *, if_not_exists: bool = False) -> None:
        """Write `value` to `key`. With `if_not_exists`, an existing value is left unchanged."""
        with self.translate_errors():
            store = self.open_store()
            write_value: Any = store.set_if_not_exists if if_not_exists else store.set
            sync(write_value(key, cpu.Buffer.from_bytes(value)))

    def delete_key(self, key: str) -> None:
        with self.translate_errors():
            sync(self.open_store().delete(key))

    def list_directory(self, prefix: str = "") -> tuple[str, ...]:
        """List the names directly under `prefix`, which defaults to the root of the store."""

        async def list_names() -> tuple[str, ...]:
            return tuple(
                [
                    entry_name
                    async for entry_name in self.open_store(read_only=True).list_dir(prefix)
                ]
            )

        with self.translate_errors():
            return sync(list_names())

    def is_empty(self) -> bool:
        """Return whether the location has no files, ignoring temporary zarr.*.partial files."""
        if self.local_directory is None:
            # In object storage, reading the root first avoids the need for list permission.
            if self.read_key(ROOT_KEY) is not None:
                return False
        # Existence is tested first, because a concurrent run may create the directory at any time.
        elif not os.path.lexists(self.local_directory):
            return True
        elif not os.path.isdir(self.local_directory):
            return False
        return all(
            re.fullmatch(r"zarr\..*\.partial", entry_name) for entry_name in self.list_directory()
        )


def _normalize_url(address: str) -> str:
    """Validate the object storage URL `address`, and return it without a trailing slash."""
    if re.search(r"[@?#]", address):
        # The message omits the address, which may contain a secret.
        raise InputError(
            "The store URL must not contain a user name, a password or a query string ('@', '?' "
            "or '#'). The URL is omitted here, because it may contain a credential. Set "
            "credentials in environment variables."
        )
    # pathlib turns s3://bucket into s3:/bucket.
    url = urlsplit(re.sub(r":/+", "://", address, count=1))
    if url.scheme not in _CREDENTIAL_VARIABLE_PREFIXES or not url.netloc:
        raise InputError(
            f"{address}: a store must be a local directory, or a URL that starts with s3://, "
            "gs:// or az://, followed by a bucket name."
        )
    return f"{url.scheme}://{url.netloc}{url.path}".rstrip("/")


@functools.lru_cache(maxsize=8)
def _get_object_store_client(url: str, storage_variables: tuple[tuple[str, str], ...]) -> Any:
    """Validate the environment, and return an obstore client for `url`.

    The client is cached to reuse its connections. `storage_variables`, the (name, value) pairs
    from the environment, are in the cache key, so a change to them creates a new client.
    """
    environment = dict(storage_variables)
    get_timeout_seconds()  # reports an invalid timeout now, and not during an outage
    # obstore panics on the values that are rejected here.
    for variable_name, value in storage_variables:
        if (
            "ENDPOINT" in variable_name
            and variable_name.endswith(("ENDPOINT", "_URL", "_S3"))
            and value
        ):
            if not re.fullmatch(r"https?://\S+", value):
                raise InputError(
                    f"{variable_name} must be a URL that starts with https:// or http:// and has "
                    "no whitespace. The value is omitted here, because it may contain a credential."
                )
        elif value != value.strip("\r\n") and not value.startswith("{"):
            raise InputError(
                f"{variable_name} must not start or end with a line break. Check the file that "
                "sets this environment variable for Windows (CRLF) line endings."
            )

    # obstore ignores AWS_EC2_METADATA_DISABLED and would query the metadata service.
    is_metadata_disabled = environment.get("AWS_EC2_METADATA_DISABLED", "").casefold() == "true"
    scheme = url.partition(":")[0]
    credential_prefixes = _CREDENTIAL_VARIABLE_PREFIXES[scheme]
    has_gcloud_login = scheme == "gs" and os.path.exists(
        os.path.expanduser(_GCLOUD_CREDENTIALS_PATH)
    )
    if (
        is_metadata_disabled
        and not has_gcloud_login
        and not any(variable_name.startswith(credential_prefixes) for variable_name in environment)
    ):
        secret_key_hint = " and AWS_SECRET_ACCESS_KEY" if scheme == "s3" else ""
        raise InputError(
            f"{url}: found no credentials, and AWS_EC2_METADATA_DISABLED is true; set the "
            f"environment variable {credential_prefixes[0]}{secret_key_hint}."
        )

    has_http_endpoint = any(
        "ENDPOINT" in variable_name and value.startswith("http://")
        for variable_name, value in storage_variables
    )
    options: Any = {"allow_http": True} if has_http_endpoint else {}
    # `RetryingStore` replaces obstore's retries, which last only seconds and report no progress.
    return obstore.store.from_url(url, client_options=options, retry_config={"max_retries": 0})


def _summarize_error(error: BaseException) -> str:
    """Summarize `error` in one line of up to 600 characters.

    Credentials are redacted, because the response of a service may contain an access key id.
    """
    message, _, details = str(error).partition("\n\nDebug source")
    if response := re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", message, re.DOTALL):
        message = f"the service answered {response[1]}: {response[2]}"
    elif causes := re.findall(r'message: "([^"]+)"', details):
        message += f": {causes[-1]}"
    return " ".join(redact_credentials(message).split())[:600].rstrip(".:")
