#!/bin/bash
# Becomes systemd, as process 1 of new namespaces. machine.py gives it ROOT, FOLDER, ADDRESS and CAPABILITIES,
# and pairs of a host's folder and its path in the machine.
set -eu
read -r pid_on_host _ </proc/self/stat
cd "$FOLDER"
mkdir changes merged
mount -t tmpfs tmpfs changes
mkdir changes/{upper,work}
mount -t overlay overlay -o "lowerdir=$ROOT,upperdir=changes/upper,workdir=changes/work" merged
cd merged
while (($#)); do
  mkdir -p ".$2"
  mount --bind -o ro "$1" ".$2"
  shift 2
done

# It gets no real device, and cannot change the kernel's settings.
mount -t tmpfs -o mode=755 tmpfs dev
for name in null zero full random urandom tty; do cp -a /dev/$name dev/; done
ln -s pts/ptmx dev/ptmx
mount -t proc proc proc
for name in sys sysrq-trigger; do [[ ! -e proc/$name ]] || mount --bind -o ro proc/$name proc/$name; done
mount -t sysfs -o ro sysfs sys
if grep -q :name=systemd: /proc/self/cgroup; then
  mount -t tmpfs -o mode=755 tmpfs sys/fs/cgroup
  mkdir sys/fs/cgroup/systemd
  mount -t cgroup -o none,name=systemd cgroup sys/fs/cgroup/systemd
  mount -o remount,ro sys/fs/cgroup # or systemd would mount every controller that the kernel has
else
  mount -t cgroup2 cgroup2 sys/fs/cgroup
fi

# Of Debian's own units, only the journal starts.
rm -rf {etc,lib,usr/lib}/systemd/system/*.wants lib/systemd/system-generators
mkdir -p etc/systemd/system/sysinit.target.wants
ln -s /lib/systemd/system/systemd-journald.service etc/systemd/system/sysinit.target.wants/
printf '[Journal]\nAudit=no\nReadKMsg=no\n' >etc/systemd/journald.conf
for name in passwd group; do # an unpacked tree has no accounts yet
  [[ -e etc/$name ]] || cp usr/share/base-passwd/$name.master etc/$name
done
tr -d - <proc/sys/kernel/random/uuid >etc/machine-id # a first boot would enable units again
echo provisioner >etc/hostname
printf '127.0.0.1 localhost\n%s provisioner\n' "$ADDRESS" >etc/hosts

echo "$pid_on_host" >../pid
mkdir old
pivot_root . old
hash -r
umount -l /old
rmdir /old
mount --make-rshared / # systemd leaves this to whoever starts a container
exec setpriv --bounding-set="$CAPABILITIES" env -i container=lab /lib/systemd/systemd --unit=multi-user.target
