# SPDX-License-Identifier: GPL-2.0
"""An NVMe-oF subsystem for each address, so that no disk has a second path to fall back on."""

from pathlib import Path

from ..guest import wait_until

_CONFIG = Path("/sys/kernel/config/nvmet")


def _name(address: str) -> str:
    return f"nqn.2014-08.org.example:{address}"


class Target:
    def __init__(self, address: str, disk: Path) -> None:
        self.disk = disk
        self._subsystem = _CONFIG / "subsystems" / _name(address)
        self._port = _CONFIG / "ports" / address.rpartition(".")[2]
        self._link = self._port / "subsystems" / _name(address)
        namespace = self._subsystem / "namespaces/1"
        for directory in (self._subsystem, namespace, self._port):
            directory.mkdir()
        (self._subsystem / "attr_allow_any_host").write_text("1")
        (namespace / "device_path").write_text(str(disk))
        (namespace / "enable").write_text("1")
        settings = {"trtype": "rdma", "adrfam": "ipv4", "traddr": address, "trsvcid": "4420"}
        for key, value in settings.items():
            (self._port / f"addr_{key}").write_text(value)

    def open_port(self) -> None:
        self._link.symlink_to(self._subsystem)

    def close_port(self) -> None:
        self._link.unlink()


class Host:
    def __init__(self, address: str, name: str | None = None, port: int = 4420) -> None:
        self._address, self._name, self._port = address, name or _name(address), port

    def _controller(self) -> Path | None:
        for name in Path("/sys/class/nvme").glob("*/subsysnqn"):
            try:
                if name.read_text().strip() == self._name:
                    return name.parent
            except OSError:
                continue
        return None

    def disk(self) -> Path:
        """With multipath the kernel lists nvmeXcYn1 here, for the disk nvmeXn1."""
        controller = self._controller()
        for path in controller.glob("nvme*n1") if controller else []:
            return Path("/dev", f"{path.name.removesuffix('n1').partition('c')[0]}n1")
        raise FileNotFoundError(f"no disk from {self._address}")

    def try_to_connect(self) -> bool:
        options = (
            f"transport=rdma,traddr={self._address},trsvcid={self._port},nqn={self._name},"
            "nr_io_queues=1,queue_size=16,keep_alive_tmo=40,reconnect_delay=1,ctrl_loss_tmo=-1"
        )
        try:
            if not self._controller():
                with open("/dev/nvme-fabrics", "r+b", buffering=0) as fabrics:
                    fabrics.write(options.encode())
        except OSError:
            return False
        return True

    def connect(self) -> None:
        wait_until(self.try_to_connect, f"NVMe-oF connects to {self._address}")

    def reset(self) -> None:
        if controller := self._controller():
            (controller / "reset_controller").write_text("1")

    def reconnect(self) -> None:
        self.disconnect()
        self.connect()

    def disconnect(self) -> None:
        if controller := self._controller():
            (controller / "delete_controller").write_text("1")
        wait_until(lambda: not self._controller(), "the NVMe controller is gone")
