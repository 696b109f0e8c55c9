"""Resumable download of a file of known size and SHA-256 checksum, with retries and exponential backoff."""

import time
from http import HTTPStatus
from pathlib import Path

import requests
import tqdm
import urllib3

from jaxlin.errors import InputError
from jaxlin.files import TEMP_SUFFIX, compute_sha256

TIMEOUT_SECONDS = 15.0  # Connect and read timeout. Each consecutive failure increases it by this amount.
RETRY_DELAY_SECONDS = 0.5  # Delay before the first retry. Each further consecutive failure doubles it.
MAX_ATTEMPTS = 6  # Consecutive attempts without progress.
MAX_OFFLINE_ATTEMPTS = 2  # Applies instead until the server has been reached.


def _is_retryable(status_code: int) -> bool:
    is_busy = status_code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return is_busy or status_code >= HTTPStatus.INTERNAL_SERVER_ERROR


def _write_response(response: requests.Response, partial_path: Path, size_bytes: int) -> None:
    """Writes the body to `partial_path`, unbuffered so that a killed process loses no received data."""
    is_resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
    offset = partial_path.stat().st_size if is_resumed else 0
    remote_size = offset + int(response.headers.get("Content-Length", size_bytes - offset))
    if remote_size != size_bytes:
        raise InputError(f"the server offers {remote_size:,} bytes, but the expected size is {size_bytes:,}")
    progress_bar = tqdm.tqdm(
        desc=partial_path.stem, total=size_bytes, initial=offset, unit="B", unit_scale=True, leave=False, disable=None
    )
    with progress_bar, partial_path.open("ab" if is_resumed else "wb", buffering=0) as file:
        while file.tell() < size_bytes and (content := response.raw.read1(min(2**20, size_bytes - file.tell()))):
            progress_bar.update(file.write(content))


def _download_with_retries(url: str, partial_path: Path, size_bytes: int) -> None:
    failure_count = 0
    max_received_bytes = partial_path.stat().st_size
    is_reachable = False
    while (offset := partial_path.stat().st_size) < size_bytes:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        timeout = TIMEOUT_SECONDS * (failure_count + 1)
        try:
            with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
                is_reachable = True
                cause = "the response was truncated" if response.ok else f"HTTP {response.status_code}"
                if response.ok:
                    _write_response(response, partial_path, size_bytes)
                elif not _is_retryable(response.status_code):
                    raise InputError(cause)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            is_reachable = is_reachable or isinstance(error, requests.ReadTimeout)
            cause = type(error).__name__
        received_bytes = partial_path.stat().st_size
        failure_count = 0 if received_bytes > max_received_bytes else failure_count + 1
        max_received_bytes = max(max_received_bytes, received_bytes)
        if failure_count >= (MAX_ATTEMPTS if is_reachable else MAX_OFFLINE_ATTEMPTS):
            raise InputError(cause + ("; another run will carry on from the partial file" if received_bytes else ""))
        time.sleep(RETRY_DELAY_SECONDS * 2 ** (failure_count - 1) if failure_count else 0)


def fetch_file(url: str, path: Path, size_bytes: int, checksum: str) -> None:
    """Downloads a file unless it exists, resuming any partial download.

    Args:
      url: The file's URL.
      path: The destination. The caller must hold a lock that excludes other processes from it.
      size_bytes: The expected size.
      checksum: The expected SHA-256 digest, in hexadecimal.
    """
    if path.exists():
        return
    partial_path = path.with_name(path.name + TEMP_SUFFIX)
    partial_path.touch()
    _download_with_retries(url, partial_path, size_bytes)
    if (actual_checksum := compute_sha256(partial_path)) != checksum:
        partial_path.unlink()
        raise InputError(f"its checksum is wrong: SHA-256 {actual_checksum}, expected {checksum}")
    partial_path.replace(path)
