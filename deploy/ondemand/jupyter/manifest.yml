name: JupyterLab
category: Interactive Apps
subcategory: Servers
role: batch_connect
description: JupyterLab in your home directory, on a machine that is started for you.
