"""The lab's own control groups. The kubelet makes its groups below them, so all go at the end."""

from pathlib import Path

from lab.host import LabError

NAME = "pilot-provisioner-lab"
V2_CONTROLLERS = ("cpu", "memory", "pids")


def choose(own_groups: str, mounts: str) -> list[Path]:
    """The folders for the lab's groups, given /proc/self/cgroup and /proc/self/mounts."""
    table = [line.split() for line in mounts.splitlines()]
    v1 = [(Path(row[1]), set(row[3].split(","))) for row in table if row[2] == "cgroup"]
    folders = []
    for line in own_groups.splitlines():
        _, controllers, group = line.split(":", 2)
        for mount, options in v1:
            if options.issuperset(controllers.split(",")):
                # Below the caller's group, whose limits then still hold. A container may see
                # that group as the top of the mount.
                own = mount / group.lstrip("/")
                folders.append((own if own.is_dir() else mount) / NAME)
                break
    if any("memory" in options for _, options in v1):
        return folders
    for row in table:
        if row[2] == "cgroup2":
            # In v2 a group with processes, as the caller's is, passes no controller down.
            return [_top_of_v2(Path(row[1])) / NAME]
    raise LabError("the lab needs control groups, and /sys/fs/cgroup has none mounted")


def _top_of_v2(mount: Path) -> Path:
    control = mount / "cgroup.subtree_control"
    if missing := [name for name in V2_CONTROLLERS if name not in control.read_text().split()]:
        wanted = " ".join(f"+{name}" for name in missing)
        raise LabError(
            f"the lab needs the cgroup controllers {', '.join(missing)}, and changes no host "
            f"setting itself. To enable them: echo {wanted} > {control}"
        )
    return mount


def create(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if (folder / "tasks").exists():  # a new v1 cpuset takes no process until it has these
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (folder / name).exists():
                (folder / name).write_text((folder.parent / name).read_text())


def vacate(folder: Path) -> bool:
    """Move a v2 group's processes into a child group. True once there were none to move."""
    (folder / "node").mkdir(exist_ok=True)
    processes = (folder / "cgroup.procs").read_text().split()
    for process in processes:
        (folder / "node" / "cgroup.procs").write_text(process)
    return not processes


def remove(folder: Path) -> bool:
    """Remove a group and all below it. Raises `OSError` while one still has a process."""
    if folder.exists():
        for child in folder.iterdir():
            if child.is_dir():
                remove(child)
        folder.rmdir()
    return True
