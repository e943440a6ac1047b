"""Test hosts in network namespaces of our own making. They hang on a bridge that leads nowhere else.

To run a command on the first of two, with Ray on both and 20 ms each way between them:

    python -m tests.cluster.hosts --delay-ms 20 python -m draftwood.evals.speedup PROMPTS -pp 2 --ray-address auto
"""

import argparse
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from draftwood.server.cluster.launch import LOCAL_ENVIRONMENT
from tests.server.running import ROOT, wait_until

SUBNET = "10.77.0"


def run(*command):
    subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL)


class Host:
    def __init__(self, name, number):
        self.name, self.address, self.port = f"{name}-{number}", f"{SUBNET}.{number + 1}", f"port{number}"
        self.enter, self.uplink = ["ip", "netns", "exec", self.name], self.port

    def processes(self, word=""):
        listed = subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True).stdout
        found = []
        for pid in listed.split():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                found += [process] * (word in " ".join(process.cmdline()))
        return found

    @contextmanager
    def entered(self):
        """This thread is on the host, and so is whatever it starts."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as away:
            assert libc.setns(away.fileno(), 0) == 0
            try:
                yield
            finally:
                assert libc.setns(home.fileno(), 0) == 0

    def remove(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        subprocess.run(["ip", "netns", "delete", self.name], stderr=subprocess.DEVNULL)


class Network:
    def __init__(self, count, folder):
        name = f"draftwood-{os.getpid()}"
        self.switch, self.hosts, self.folder = Host(name, 99), [Host(name, n) for n in range(count)], folder

    def ip(self, words):
        run("ip", "-n", self.switch.name, *words.split())

    def build(self):
        self.ip("link add hub up type bridge")
        for host in self.hosts:
            run("ip", "netns", "add", host.name)
            self.ip(f"link add {host.port} up master hub type veth peer name eth0 netns {host.name}")
            for words in ("link set lo up", "link set eth0 up", f"address add {host.address}/24 dev eth0"):
                run("ip", "-n", host.name, *words.split())
            run("ip", "-n", host.name, "route", "add", "default", "dev", "eth0")  # by which Ray finds its address

    def delay(self, host, ms):
        """Each way. Not every kernel has netem, so the link goes through two taps with wirefilter between them."""
        near, far, bridge, sockets = (f"{word}-{host.port}" for word in ("near", "far", "own", f"{self.folder}/vde"))
        self.ip(f"link add {bridge} up type bridge")
        for tap, master in ((near, bridge), (far, "hub")):
            self.ip(f"tuntap add {tap} mode tap")
            self.ip(f"link set {tap} up master {master}")
        self.ip(f"link set {host.port} master {bridge}")
        run(*self.switch.enter, "vde_switch", "--daemon", "--hub", "--tap", near, "--sock", sockets)
        command = [*self.switch.enter, "wirefilter", "-v", f"{sockets}:tap://{far}", "-d", str(ms)]
        self.wirefilter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)  # ends at EOF
        host.uplink = far

    def start_ray(self, cpus):
        """On every host, with the first as its head. As in `start_local_ray`, it is kept from probing for a cloud."""
        Path(self.folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        address, own = f"{self.hosts[0].address}:6379", {"HOME": self.folder, "PYTHONPATH": str(ROOT)}
        settings = {name: value for name, value in LOCAL_ENVIRONMENT.items() if "OSX_CLUSTER" not in name}
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.folder}/ray"]
        for host in self.hosts:
            flags = head if host is self.hosts[0] else [f"--address={address}"]
            flags += [f"--node-ip-address={host.address}", f"--num-cpus={cpus}", '--resources={"TPU": 0}']
            command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--object-store-memory=100000000", *flags]
            environment = os.environ | settings | own
            if host is self.hosts[0]:
                subprocess.run([*host.enter, *command], check=True, env=environment)
            else:  # a driver joins the head's node if it can see its processes
                apart = ["unshare", "--pid", "--fork", "--mount-proc"]
                subprocess.Popen([*host.enter, *apart, *command, "--block"], env=environment)
                wait_until(partial(host.processes, "raylet/raylet"))
        return address

    @contextmanager
    def cut(self, host):
        """Packets vanish, and neither side is told."""
        self.ip(f"link set {host.uplink} nomaster")
        try:
            yield
        finally:
            self.ip(f"link set {host.uplink} master hub")


@contextmanager
def network(count):
    with tempfile.TemporaryDirectory() as folder:
        net = Network(count, folder)
        if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", net.switch.name]).returncode:
            pytest.skip("needs iproute2, and the right to make network namespaces")
        try:
            net.build()
            yield net
        finally:
            for host in (*net.hosts, net.switch):
                host.remove()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--delay-ms", type=int, default=0)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    os.environ |= {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}  # the hosts have another home, and no way out
    with network(2) as net, net.hosts[0].entered():
        if args.delay_ms:
            net.delay(net.hosts[1], args.delay_ms)
        return subprocess.run(args.command, env=os.environ | {"RAY_ADDRESS": net.start_ray(cpus=2)}).returncode


if __name__ == "__main__":
    sys.exit(main())
