"""The lab's servers, on all of its addresses."""

import asyncio
import contextlib
import functools
import hashlib
import http.server
import resource
import socket
import ssl
import struct
import threading


class Site(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_request(self, *_):
        print(self.headers["Host"], self.command, self.path, flush=True)


def serve_site(port, context=None):
    handler = functools.partial(Site, directory="site")
    server = http.server.ThreadingHTTPServer(("", port), handler, bind_and_activate=False)
    server.socket = listen(port)
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever).start()


def listen(port):
    return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)


async def echo(reader, writer):
    while data := await reader.read(1 << 18):
        writer.write(data)
        await writer.drain()


async def greet(reader, writer):
    """Speaks first."""
    writer.write(b"220 welcome\n")
    await echo(reader, writer)


async def digest(reader, writer):
    """Speaks only after the client's half-close."""
    writer.write(hashlib.sha256(await reader.read()).hexdigest().encode() + b"\n")


async def flood(_, writer):
    """Sends 256 MiB."""
    for _ in range(256):
        writer.write(bytes(1 << 20))
        await writer.drain()


async def deaf(*_):
    await asyncio.Future()


async def crash(reader, writer):
    """Resets the connection after one line."""
    await reader.readline()
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Datagrams(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, sender):
        self.transport.sendto(data, sender)


async def closing(serve, reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        await serve(reader, writer)


async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    serve_site(80)
    serve_site(443, context)
    for port, serve in {7: echo, 25: greet, 100: digest, 101: flood, 102: deaf, 103: crash}.items():
        await asyncio.start_server(functools.partial(closing, serve), sock=listen(port), backlog=4096)
    # Each has its own socket, so that it answers from the address that was asked.
    for address in ["127.0.0.1", "203.0.113.10", "203.0.113.20", "2001:db8::10"]:
        await asyncio.get_running_loop().create_datagram_endpoint(Datagrams, (address, 7))
    print("ready", flush=True)
    await asyncio.Future()


asyncio.run(main())
