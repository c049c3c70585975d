# What confines a container on a node with AppArmor, unless its pod says otherwise.
# It allows everything but mounting, and the files through which the host can be changed.

profile berth-default flags=(attach_disconnected, mediate_deleted) {
  capability,
  file,
  network,
  umount,
  deny mount,

  # The node's own processes are unconfined, or have the profile of their runtime.
  signal (receive) peer=unconfined,
  signal (receive) peer=runc,
  signal (receive) peer=crun,
  signal (send, receive) peer=berth-default,
  ptrace (trace, tracedby, read, readby) peer=berth-default,

  deny /proc/* w,
  deny /proc/{acpi,bus,fs,irq,scsi}/** w,
  deny /proc/{kcore,kmem,mem,sysrq-trigger} rwklx,
  # Of the sysctls, only kernel.shm* may be written.
  deny /proc/sys/[^k]** w,
  deny /proc/sys/kernel/{?,??,[^s][^h][^m]**} w,

  # Of /sys, only the cgroups may be written.
  deny /sys/[^f]*/** wklx,
  deny /sys/f[^s]*/** wklx,
  deny /sys/fs/[^c]*/** wklx,
  deny /sys/fs/c[^g]*/** wklx,
  deny /sys/{firmware,kernel/security,devices/virtual/powercap}/** rwklx,
}
