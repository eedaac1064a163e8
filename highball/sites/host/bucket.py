"""The host's folder in an S3-compatible bucket. This is the only code that holds credentials.

botocore signs, lists and removes. The objects' bytes travel through presigned URLs, as those of the sites do, so the
check at start-up tries exactly what a site will do.

S3 and R2 let a presigned URL live for 7 days at most. S3 takes 3,500 writes and 5,500 reads a second for a prefix. R2
takes one write a second to a key, and only some checksum headers. Encryption checks every object, so none is sent.
"""

import hashlib
import logging
import re
import secrets
import threading
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import fsspec.config

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc import tls
from highball.comm.rpc.bucket import KEY_BYTES, TAG_BYTES, TOO_SLOW, BucketFailed, BucketTransfers
from highball.comm.rpc.invite import Endpoint, parse_endpoint
from highball.common.background import JobThread, result_within, run_in_background
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError, first_line
from highball.common.proxies import name_in_no_proxy
from highball.common.text import without_credentials
from highball.sites.config import parse_bucket
from highball.sites.host.bucket_record import BucketRecord, read_bucket_record, write_bucket_record
from highball.sites.host.folder import HostFolder

log = logging.getLogger(__name__)

T = TypeVar("T")

_URL_SECONDS = 3600  # For which a presigned URL is valid. S3 lets the host's clock be wrong by a quarter of this.
_NAME_BYTES = 16
_REQUEST_SECONDS = 5.0
_PATIENCE_SECONDS = 10.0  # For the check at start-up, and for the last listing.
_REMOVING_THREADS = 16
_TEST_BYTES = 1 << 14
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_ADVICE = {
    "NoSuchBucket": "Create the bucket, or check its name and AWS_ENDPOINT_URL.",
    "InvalidAccessKeyId": _CREDENTIALS,
    "SignatureDoesNotMatch": _CREDENTIALS,
    "ExpiredToken": _CREDENTIALS,
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "AuthorizationHeaderMalformed": "Set AWS_DEFAULT_REGION to the bucket's region.",
    "AuthorizationQueryParametersError": "Set AWS_DEFAULT_REGION to the bucket's region.",
    "answered 40": f"The host must be allowed to list, write, read and remove objects there. {_CREDENTIALS}",
    "certificate": "Give its authority's certificate in AWS_CA_BUNDLE.",
}


class Bucket:
    """All calls block, and any thread may make them. Their failures are `BucketFailed`."""

    def __init__(self, url: str, folder_name: str, earlier_region: str | None = None) -> None:
        self._name, prefix = parse_bucket(url)
        self._prefix = f"{prefix}/{folder_name}/".lstrip("/")
        self.url = f"s3://{self._name}/{self._prefix}"
        try:
            import botocore.exceptions
            import botocore.session
        except ImportError:
            raise UsageError("--bucket needs botocore. Install Highball with the extra `s3`.") from None
        self._errors = botocore.exceptions
        self._options = fsspec.config.conf.get("s3", {})  # A checkpoint URL heeds these too.
        try:
            self._session = botocore.session.Session(profile=self._options.get("profile"))
            self._client = self._open_client(earlier_region)
            self.region: str | None = self._client.meta.region_name
            self.endpoint = _endpoint_of(self._presigned("get_object", "test"))
            proxy = tls.proxy_to(self.endpoint.host, self.endpoint.port, self.endpoint.scheme)
            self.transfers = BucketTransfers(self.endpoint, proxy, self._session.get_config_variable("ca_bundle"))
        except botocore.exceptions.NoCredentialsError:
            raise UsageError(f"--bucket needs credentials, but none were found. {_CREDENTIALS}") from None
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, ValueError, OSError) as error:
            reason = without_credentials(first_line(error)).rstrip(".:")
            raise UsageError(f"--bucket cannot be used: {reason}. Check the AWS_ variables and ~/.aws.") from None
        self._writes: dict[str, threading.Event] = {}  # That are under way, by name.
        self._removers = [JobThread("bucket") for _ in range(_REMOVING_THREADS)]

    @staticmethod
    def new_name() -> str:
        """No name is written twice, so no store's limit on the writes of one key applies."""
        return secrets.token_hex(_NAME_BYTES)

    def to_write(self, name: str, size: int) -> pb.BucketObject:
        """Describe a new object, with a new key. Its URL takes only a body of that size."""
        with self._translating_errors():
            url = self._presigned("put_object", name, ContentLength=size + TAG_BYTES)
        return pb.BucketObject(path=_path_of(url), key=secrets.token_bytes(KEY_BYTES), size=size)

    def to_read(self, name: str, written: pb.BucketObject) -> pb.BucketObject:
        with self._translating_errors():
            url = self._presigned("get_object", name)
        return pb.BucketObject(path=_path_of(url), key=written.key, size=written.size, digest=written.digest)

    def write(self, name: str, data: bytes, seconds: float) -> pb.BucketObject:
        """Write an object, and return what a site needs to read it."""
        written = self.to_write(name, len(data))
        written.digest = hashlib.sha256(data).digest()
        ended = self._writes[name] = threading.Event()
        try:
            self.transfers.put(written, data, seconds)
        finally:
            del self._writes[name]
            ended.set()
        return self.to_read(name, written)

    def check(self, name: str, seconds: float) -> None:
        """Write a small object of this name, and read it back."""
        self.transfers.get(self.write(name, bytes(_TEST_BYTES), seconds), seconds)

    def empty(self) -> None:
        """Remove all of the folder's objects. One that is being written would appear afterwards, so it is awaited."""
        deadline = time.monotonic() + _REQUEST_SECONDS
        for ended in self._writes.copy().values():
            ended.wait(max(0, deadline - time.monotonic()))
        self.remove(_within(_PATIENCE_SECONDS, self.names))

    def names(self) -> set[str]:
        """List the folder's objects. Whatever is not named like ours is left out, and so is never removed."""
        with self._translating_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._prefix)
            names = [item["Key"].removeprefix(self._prefix) for page in pages for item in page.get("Contents", ())]
        return {name for name in names if re.fullmatch(f"[0-9a-f]{{{2 * _NAME_BYTES}}}", name)}

    def remove(self, names: Collection[str]) -> None:
        """Remove objects one by one, since stores differ in the checksums that they want for a batch."""
        ordered = list(names)
        shares = [ordered[first::_REMOVING_THREADS] for first in range(min(len(ordered), _REMOVING_THREADS))]
        jobs = [
            remover.submit(partial(self._remove_in_turn, share))
            for remover, share in zip(self._removers, shares, strict=False)
        ]
        for job in jobs:
            job.result()

    def _remove_in_turn(self, names: list[str]) -> None:
        with self._translating_errors():
            for name in names:
                self._client.delete_object(Bucket=self._name, Key=self._prefix + name)

    def _open_client(self, earlier_region: str | None) -> Any:
        client = self._new_client()  # It only finds the endpoint, since a client reads NO_PROXY when it is made.
        name_in_no_proxy(client.meta.endpoint_url)
        if not str(urllib.parse.urlsplit(client.meta.endpoint_url).hostname).endswith(".amazonaws.com"):
            return self._new_client()
        # botocore follows S3 to a bucket's region, but a presigned URL must name that from the start.
        try:
            reply = client.head_bucket(Bucket=self._name)
        except self._errors.ClientError as error:
            reply = error.response
        except (self._errors.ConnectionError, self._errors.HTTPClientError):
            reply = {}
        region = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region", earlier_region)
        # Otherwise the URLs name the global endpoint, which redirects while a bucket is new.
        return self._new_client(region_name=region, s3={"addressing_style": "virtual"})

    def _new_client(self, **settings: Any) -> Any:
        from botocore.config import Config

        config = Config(
            signature_version="s3v4",
            connect_timeout=_REQUEST_SECONDS,
            read_timeout=_REQUEST_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=_REMOVING_THREADS + 1,
            request_checksum_calculation="when_required",  # Not every store takes the default checksums.
            response_checksum_validation="when_required",
            **settings,
        )
        arguments = {
            "endpoint_url": self._options.get("endpoint_url"),
            "aws_access_key_id": self._options.get("key"),
            "aws_secret_access_key": self._options.get("secret"),
            "aws_session_token": self._options.get("token"),
        }
        return self._session.create_client("s3", config=config, **arguments | self._options.get("client_kwargs", {}))

    def _presigned(self, operation: str, name: str, **parameters: Any) -> str:
        parameters |= {"Bucket": self._name, "Key": self._prefix + name}
        return str(self._client.generate_presigned_url(operation, parameters, ExpiresIn=_URL_SECONDS))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        errors = self._errors
        try:
            yield
        except errors.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            code = re.sub(r"\W", "", str(error.response.get("Error", {}).get("Code")))[:60]
            raise BucketFailed(f"it has answered {status} {code}") from None
        except errors.SSLError:
            raise BucketFailed("its TLS certificate is not trusted, or TLS has failed") from None
        except (errors.ConnectionError, errors.HTTPClientError):
            raise BucketFailed("it cannot be reached") from None
        except Exception as error:  # Such as credentials that cannot be renewed, or a reply that is not S3's.
            raise BucketFailed(f"botocore has raised {type(error).__name__}") from None


@contextmanager
def open_bucket(url: str | None, folder: HostFolder) -> Iterator[Bucket | None]:
    """Check the bucket of --bucket, and put its endpoint in the invites. Afterwards, remove the run's objects."""
    earlier = read_bucket_record(folder)
    if url is None:
        _warn_of_leftovers(earlier, None)
        write_bucket_record(folder, None)
        yield None
        return
    token = earlier.token if earlier else secrets.token_hex(8)
    # A copy of the host's folder gets another folder in the bucket, so that neither host removes the other's objects.
    folder_name = f"highball-{digest_of_json([token, str(folder.root.resolve())])}"
    bucket = Bucket(url, folder_name, earlier.region if earlier else None)
    record = BucketRecord(token, str(bucket.endpoint), bucket.url, bucket.region, is_empty=False)
    _check_at_start(url, bucket, has_worked=earlier is not None and earlier.is_at(record))
    _warn_of_leftovers(earlier, record)
    write_bucket_record(folder, record)
    log.info("Large transfers pass through %s at %s.", bucket.url, bucket.endpoint.url)
    try:
        yield bucket
    finally:
        try:
            bucket.empty()
            write_bucket_record(folder, record._replace(is_empty=True))
        except BucketFailed as failure:
            log.warning(
                "The objects in %s could not be removed: %s. The same command removes them, or you may.",
                bucket.url,
                failure,
            )


def _check_at_start(url: str, bucket: Bucket, has_worked: bool) -> None:
    """A store that is merely down does not keep a run from resuming, if the run has used it before."""
    name = bucket.new_name()

    def try_everything() -> None:
        bucket.names()
        try:
            bucket.check(name, _REQUEST_SECONDS)
        finally:
            bucket.remove([name])

    try:
        _within(_PATIENCE_SECONDS, try_everything)
    except BucketFailed as failure:
        problem = f"--bucket {url} cannot be used at {bucket.endpoint.url}: {failure}."
        advice = next((advice for sign, advice in _ADVICE.items() if sign in str(failure)), None)
        if advice or not has_worked:
            raise UsageError(f"{problem} {advice or 'Check AWS_ENDPOINT_URL, and that the store is up.'}") from None
        log.warning("%s The host uses its own connection until the store works again.", problem)


def _within(seconds: float, job: Callable[[], T]) -> T:
    try:
        return result_within(run_in_background("bucket", job), seconds)
    except TimeoutError:
        raise BucketFailed(TOO_SLOW) from None


def _warn_of_leftovers(earlier: BucketRecord | None, record: BucketRecord | None) -> None:
    if earlier and not earlier.is_empty and not (record and earlier.is_at(record)):
        log.warning("An earlier start may have left objects in %s. The run does not need them.", earlier.url)


def _endpoint_of(url: str) -> Endpoint:
    parts = urllib.parse.urlsplit(url)
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    endpoint = parse_endpoint(f"{parts.hostname}:{port}/{parts.scheme}")
    if not endpoint or parts.username:
        raise ValueError("its endpoint must look like https://HOST or http://HOST:PORT")
    return endpoint


def _path_of(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return f"{parts.path}?{parts.query}"
