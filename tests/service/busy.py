"""An operator that runs for many minutes in four bytes, for the tests that stop it."""

import json
import socket
from urllib.parse import urlsplit

import opwire

ELEMENTS = 3 * 10**12


def start_endless(context):
    result = opwire.prod(opwire.broadcast_to(opwire.ones(1, device=context), (ELEMENTS,)))
    context.batcher.flush()
    return result


def raw_request(token, method, path, body=None, padding=0):
    text = ("" if body is None else json.dumps(body)) + " " * padding
    head = f"host: a\r\nauthorization: Bearer {token}\r\ncontent-length: {len(text)}"
    return f"{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{text}".encode()


def endless_call(token, context=None, padding=0):
    """With a context, its handle 1 must hold a float32."""
    if context is None:
        image = {"dtype": "float32", "shape": [1, 1, 1, 1], "data": [1]}
        weight = {"dtype": "float32", "shape": [1, 1, 600, 600], "data": [1] * 600**2}
        call = {"args": [image, weight], "kwargs": {"padding": 1300}}
        return raw_request(token, "POST", "/v1/ops/nn.conv2d", call, padding)
    spread = {"handle": 1, "dtype": "float32", "shape": [ELEMENTS], "strides": [0]}
    call = {"context": context, "keep": True, "args": [spread]}
    return raw_request(token, "POST", "/v1/ops/prod", call, padding)


def socket_to(server):
    url = urlsplit(server.url)
    return socket.create_connection((url.hostname, url.port), timeout=30)
