# The only file to edit. The form offers these choices, and any other value is refused.
cluster: htcondor                       # its file in clusters.d, without .yml
portal: https://ondemand.example.org    # as a browser's address bar shows it, with no path
hours: [1, 2, 4, 8]
profiles:
  small: {title: "1 core, 2 GiB", cpus: 1, memory_mib: 2048, disk_mib: 4096}
  gpu:
    title: 4 cores, 16 GiB and a GPU
    cpus: 4
    memory_mib: 16384
    disk_mib: 20480
    gpus: 1
    image: registry.example.org/lab/notebook:3
