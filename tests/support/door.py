"""The front door with no Triton behind it, which opens in a moment."""

import re
from contextlib import contextmanager

from tests.support.commands import wait_until
from tests.support.serving import Endpoints, log_fields
from triton_ssd.config.settings import Settings, flag_name
from triton_ssd.serve.ports import PORTS, on_private_ports
from triton_ssd.serve.service import Service


@contextmanager
def lone_door(limits=None, **settings):
    """Its endpoints, with its `service` and the path of its `log`."""
    ports = on_private_ports(Settings()).model_dump(include=set(PORTS))
    service = Service(Settings(**settings, **ports), limits=limits)
    with service.door:
        endpoints = Endpoints({flag_name(name): port for name, port in ports.items()})
        endpoints.service, endpoints.log = service, service.door.log.path
        yield endpoints


def accesses(log):
    """The fields of each of the door's lines."""
    lines = re.findall(r"^\[triton-ssd INFO door\] access (.*)\n", log.read_text(errors="replace"), re.MULTILINE)
    return [log_fields(line) for line in lines]


def logged(log, request_id):
    """The status, the cause and the field of the one line with that id."""

    def lines():
        return [line for line in accesses(log) if line["id"] == request_id]

    wait_until(lines, timeout=60)
    (line,) = lines()
    return int(line["status"]), line["cause"], line["field"]
