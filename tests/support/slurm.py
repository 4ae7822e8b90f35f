"""A real Slurm of one node on loopback, whose GPUs are links to /dev/null."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import Process, cluster_folder, free_port, wait_for


class Slurm:
    """munged, slurmctld and slurmd. `controller` can be stopped and started again.

    A program needs `env` to reach it. Jobs get no control groups, and there is no accounting.
    """

    def __init__(self, gpus=4, shards_per_gpu=4):
        self.node = socket.gethostname().partition(".")[0]
        # Slurm listens on the address of the host's name.
        assert socket.gethostbyname(socket.gethostname()).startswith("127."), "not on loopback"
        self._root = root = cluster_folder("slurm")
        self._running = contextlib.ExitStack()
        # A socket's path must be short.
        self.folder = folder = Path(self._running.enter_context(tempfile.TemporaryDirectory()))
        (libraries,) = root.glob("usr/lib/*-linux-gnu")
        self.env = {
            "PATH": f"{root}/usr/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{libraries}:{libraries}/slurm-wlm",
            "SLURM_CONF": f"{folder}/slurm.conf",
        }
        port = free_port()
        for name in ("state", "spool"):
            (folder / name).mkdir()
        for number in range(gpus):
            (folder / f"gpu{number}").symlink_to("/dev/null")
        shards = gpus * shards_per_gpu
        (folder / "gres.conf").write_text(
            f"Name=gpu Type=h100 File={folder}/gpu[0-{gpus - 1}]\nName=shard Count={shards}\n"
        )
        (folder / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={self.node}(127.0.0.1)
            SlurmctldPort={port}
            SlurmdPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            SlurmUser={getpass.getuser()}
            SlurmdUser={getpass.getuser()}
            AuthType=auth/munge
            AuthInfo=socket={folder}/munge.sock
            PluginDir={libraries}/slurm-wlm
            PlugStackConfig={folder}/plugstack.conf
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            MailProg=/bin/true
            MessageTimeout=3
            ProctrackType=proctrack/pgid
            TaskPlugin=task/none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
            SlurmdParameters=config_overrides
            GresTypes=gpu,shard
            NodeName={self.node} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:h100:{gpus},shard:{shards}
            PartitionName=all Nodes=ALL Default=YES
        """)
        self._munged = self._process(
            "munged",
            "--foreground",
            "--force",  # it would refuse a folder that only its owner can enter
            *(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")),
            f"--socket={folder}/munge.sock",
        )
        self._munged.ready = (folder / "munge.sock").exists
        self.controller = self._process("slurmctld", "-D", port=port)
        self._slurmd = self._process("slurmd", "-D", "-d", root / "usr/sbin/slurmstepd")

    def _process(self, name, *flags, port=None):
        command = [self._root / "usr/sbin" / name, *flags]
        return Process(command, self.folder / f"{name}.log", env=self.env, port=port)

    def agent_env(self, nvml, proc_root):
        """Show a stand-in /proc the steps' sockets, and return the environment of its agent."""
        (proc_root / "net/unix").symlink_to("/proc/net/unix")
        libraries = f"{nvml.env['LD_LIBRARY_PATH']}:{self.env['LD_LIBRARY_PATH']}"
        return nvml.env | self.env | {"LD_LIBRARY_PATH": libraries}

    def run(self, name, *arguments):
        """Run one of Slurm's commands, and return its output."""
        (program,) = self._root.glob(f"usr/*bin/{name}")
        result = subprocess.run(
            [program, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | self.env,
            cwd=self.folder,
            timeout=60,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def submit(self, *options, script="sleep 600"):
        """Return the id of a new job once it runs."""
        job = self.run("sbatch", "--parsable", *options, "--wrap", script).strip()
        wait_for(lambda: "RUNNING" in self.run("squeue", "-h", "-j", job, "-o", "%T"), "the job")
        return job

    def cancel_all(self):
        self.run("scancel", "--partition=all")
        wait_for(lambda: not self.run("squeue", "-h"), "the jobs to end")

    def __enter__(self):
        with self._running as stack:
            self.run("mungekey", "-c", "-k", self.folder / "munge.key")
            for daemon in (self._munged, self.controller, self._slurmd):
                stack.enter_context(daemon)
            wait_for(lambda: self.run("sinfo", "-h", "-o", "%T").strip() == "idle", "the node")
            stack.callback(self.cancel_all)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()
