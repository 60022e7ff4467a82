"""Runs in a guest. Its first argument names a function, which gets the others."""

import contextlib
import resource
import socket
import sys


@contextlib.contextmanager
def raises(error):
    try:
        yield
    except error:
        return
    raise AssertionError(f"no {error.__name__}")


def datagrams(address, port):
    family, *_, place = socket.getaddrinfo(address, port)[0]
    udp = socket.socket(family, socket.SOCK_DGRAM)
    udp.connect(place)
    return udp


def echoes(connection, data=b"ping\n"):
    connection.sendall(data)
    assert connection.recv(1 << 16) == data


def sockets():
    for address in ["203.0.113.10", "2001:db8::10"]:
        udp = datagrams(address, 7)
        for size in [1, 1400, 60_001]:
            echoes(udp, bytes(index % 251 for index in range(size)))
        # Nothing listens at port 9.
        with raises(ConnectionRefusedError):
            echoes(datagrams(address, 9))
        with raises(ConnectionRefusedError):
            socket.create_connection((address, 9))
    with raises(ConnectionRefusedError):
        echoes(datagrams("10.9.9.9", 7))
    with raises(ConnectionResetError):
        echoes(socket.create_connection(("a.test", 103)))
    # The server answers a line that has no end.
    echoes(socket.create_connection(("a.test", 7)), b"PING")
    # These fit no datagram, so both the guest and the gateway ask again over TCP.
    assert len(socket.getaddrinfo("many.test", 0, socket.AF_INET, socket.SOCK_STREAM)) == 200
    assert socket.gethostbyname_ex("alias.test") == ("a.test", ["alias.test"], ["203.0.113.10"])
    with raises(socket.gaierror):
        socket.getaddrinfo("missing.test", 0)


def many():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    connections = [socket.create_connection(("203.0.113.10", 7)) for _ in range(1000)]
    for number, connection in enumerate(connections):
        echoes(connection, b"%d\n" % number)
    for connection in connections:
        connection.close()
    for _ in range(10_000):
        with socket.create_connection(("203.0.113.10", 7)) as connection:
            echoes(connection)


def slow():
    """Reads nothing of 256 MiB, and writes to a server that reads nothing, until a line comes."""
    flood, deaf = (socket.create_connection(("a.test", port)) for port in [101, 102])
    deaf.settimeout(1)
    with raises(TimeoutError):
        for _ in range(256):
            deaf.sendall(bytes(1 << 20))
    print("stalled", flush=True)
    input()
    print(sum(iter(lambda: len(flood.recv(1 << 20)), 0)))


def ask(address, port):
    udp = datagrams(address, int(port))
    udp.send(b"?")
    print(udp.recv(100).decode())


def answer(port):
    """Tells each sender its address."""
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("", int(port)))
    open("/ready", "w").close()
    while sender := udp.recvfrom(100)[1]:
        udp.sendto(sender[0].encode(), sender)


globals()[sys.argv[1]](*sys.argv[2:])
