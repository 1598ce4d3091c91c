apiVersion: v2
name: pilot-provisioner
description: Starts HTCondor pilots, as many as waiting jobs can use
type: application
version: 0.2.0
appVersion: 0.2.0
