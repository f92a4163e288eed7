"""Chakra traces written byte by byte, so that the tests do not lean on forerun's own encoder."""

from formats.plain import field, varint

ALL_REDUCE, ALL_GATHER, BROADCAST, ALL_TO_ALL = 0, 2, 5, 6


def attribute(name, value):
    if isinstance(value, list):
        encoded = field(28, field(1, bytes(value)))
    elif isinstance(value, str):
        encoded = field(29, value.encode())
    else:
        encoded = field(27 if isinstance(value, bool) else 9, int(value))
    return field(1, name.encode()) + encoded


def node(number, kind, after=(), micros=0, control=(), inputs="", **attributes):
    return b"".join(
        [
            field(1, number),
            field(2, f"op{number}".encode()),
            field(3, kind),
            *(field(4, each) for each in control),
            *(field(5, each) for each in after),
            field(7, micros),
            field(8, field(1, inputs.encode())),
            *(field(10, attribute(*each)) for each in attributes.items()),
        ]
    )


def compute(number, micros, after=(), **more):
    return node(number, 4, after, micros, **more)


def collective(number, size, after=(), kind=ALL_REDUCE, **more):
    return node(number, 7, after, comm_type=kind, comm_size=size, **more)


def send(number, target, size, after=(), tag=0):
    return node(number, 5, after, comm_dst=target, comm_size=size, comm_tag=tag)


def receive(number, source, size, after=(), tag=0):
    return node(number, 6, after, comm_src=source, comm_size=size, comm_tag=tag)


def trace(*nodes, **metadata):
    head = field(1, b"0.0.4") + b"".join(field(2, attribute(*each)) for each in metadata.items())
    return b"".join(varint(len(each)) + each for each in (head, *nodes))
