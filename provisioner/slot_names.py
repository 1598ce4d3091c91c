"""Slot attributes that every pilot advertises and the service reads back."""

NAME = "PilotName"
SERVICE = "PilotService"
BACKEND = "PilotBackend"
FLAVOR = "PilotFlavor"
RESERVED = "PilotReserved"  # true while it takes only jobs of its own shape
OWN_SHAPE = "PilotOwnShape"  # whether TARGET is such a job
START_TIME = "PilotStartTime"  # when it was ready for jobs
JOB_DURATION = "PilotJobDuration"  # the run time in seconds that TARGET declares, or 0
IMAGE_VERSION = "PilotImageVersion"  # the native image sets this itself
CAN_DRAIN = "PilotCanDrain"
JOB_IMAGES = "PilotJobImages"  # the names of the image that it runs in, as jobs may write them
USER = "PilotUser"  # the only `User` whose jobs it starts
AS_USER = "PilotRunsAsUser"  # the native image sets this itself
RETIRES = "GLIDEIN_ToRetire"
DIES = "GLIDEIN_ToDie"

# All true if the pilot runs container jobs, and all false if not.
CONTAINERS = (
    "HasSingularity",
    "HasContainer",
    "HasSIF",
    "HasSandboxImage",
    "HasDockerURL",
    "HAS_SINGULARITY",
    "SINGULARITY_CAN_USE_SIF",
)

# What images made for the legacy provisioner advertise instead.
LEGACY_NAME = "K8SPodName"
