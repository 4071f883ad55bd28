"""Fetches the images that a prompt names by URL, as far as the flags allow. By default they allow none."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
from msgspec.structs import replace

from minisgl.config import Config
from minisgl.core import RequestError
from minisgl.core.errors import one_line
from minisgl.core.images import ImageFile
from minisgl.media import limits

_HEADERS = (
    ("Accept", ", ".join(limits.FORMATS.values())),
    ("Accept-Encoding", "identity"),
    ("User-Agent", "minisgl"),
)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


async def fetch_images(
    files: list[ImageFile], config: Config, reserve: Callable[[int], None] = lambda _: None
) -> list[ImageFile]:
    """Returns the files with their bytes. `reserve` is told of bytes as they come. Raises RequestError."""
    total, fetched = sum(len(file.data) for file in files), []
    try:
        async with asyncio.timeout(limits.MAX_FETCH_SECONDS):
            for file in files:
                if file.url:
                    file = replace(file, data=await _fetch(file, config, reserve), url="")
                    limits.check_prompt_bytes(total := total + len(file.data), file.field)
                fetched.append(file)
    except TimeoutError:
        raise _refusal(file, f"a prompt's URLs must all arrive within {limits.MAX_FETCH_SECONDS} s") from None
    return fetched


async def _fetch(file: ImageFile, config: Config, reserve: Callable[[int], None]) -> bytes:
    try:
        if file.url[:5].lower() != "file:":
            return await _download(file, config.media_domains, reserve)
        data = await asyncio.to_thread(_read_local, file, config.allowed_local_media_path)
    except RequestError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise _refusal(file, getattr(error, "strerror", None) or one_line(error)) from None
    reserve(len(data))
    return data


def _read_local(file: ImageFile, allowed: str | None) -> bytes:
    if not allowed:
        raise _refusal(file, "no file is read without --allowed-local-media-path")
    parts = urlsplit(file.url)
    path = Path(os.path.realpath(url2pathname(parts.path)))
    is_inside = path.is_relative_to(os.path.realpath(os.path.expanduser(allowed)))
    if parts.netloc not in ("", "localhost") or not is_inside or not path.is_file():
        raise _refusal(file, "it names no file inside --allowed-local-media-path")
    with path.open("rb") as stream:
        data = stream.read(limits.MAX_IMAGE_BYTES + 1)
    limits.check_image_bytes(len(data), file.field)
    return data


async def _download(file: ImageFile, domains: list[str], reserve: Callable[[int], None]) -> bytes:
    url = httpx.URL(file.url)
    for _ in range(1 + limits.MAX_REDIRECTS):
        addresses = await _allowed_addresses(file, url, domains)
        # A client for each hop, so that no connection or cookie passes from one host to another.
        async with await asyncio.to_thread(
            httpx.AsyncClient, headers=_HEADERS, timeout=None, trust_env=False
        ) as client:
            response = await _open(client, url, addresses)
            if response.has_redirect_location:
                url = url.join(response.headers["location"])
                continue
            if response.status_code != 200:
                raise _refusal(file, f"its server answered with the status {response.status_code}")
            limits.check_image_bytes(int(response.headers.get("content-length", 0)), file.field)
            data = bytearray()
            async for chunk in response.aiter_raw():
                limits.check_image_bytes(len(data) + len(chunk), file.field)
                reserve(len(chunk))
                data += chunk
            return bytes(data)
    raise _refusal(file, f"it redirects more than {limits.MAX_REDIRECTS} times")


async def _open(client: httpx.AsyncClient, url: httpx.URL, addresses: list[str]) -> httpx.Response:
    """Connects to an address that was checked, since a second lookup of the name could give another."""
    host, name = {"Host": url.netloc.decode()}, {"sni_hostname": url.raw_host.decode()}
    request = client.build_request("GET", url.copy_with(host=addresses[0]), headers=host, extensions=name)
    try:
        return await client.send(request, stream=True)
    except httpx.ConnectError:
        if len(addresses) == 1:
            raise
        return await _open(client, url, addresses[1:])


async def _allowed_addresses(file: ImageFile, url: httpx.URL, domains: list[str]) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host:
        raise _refusal(file, "an image's URL must start with data:, https:, http: or file:")
    if not 0 <= (url.port or 0) < 2**16:
        raise _refusal(file, "its port is out of range")
    host = url.raw_host.decode().lower().removesuffix(".")
    is_named = host in domains or url.host in domains
    if not is_named and "*" not in domains:
        raise _refusal(file, f"--allowed-media-domains doesn't list {host!r:.80}; send the image as base64")
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not is_named and not all(map(is_public, addresses)):
        raise _refusal(file, f"{host!r:.80} has a private address, so --allowed-media-domains must name it")
    return addresses


def is_public(text: str) -> bool:
    """Whether an address belongs to the internet. One that wraps an IPv4 address is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


def _refusal(file: ImageFile, reason: str) -> RequestError:
    return RequestError(f"{file.field} was not fetched: {reason}", file.field)
