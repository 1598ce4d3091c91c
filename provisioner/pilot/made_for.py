"""The slot attributes that tie a pilot to the jobs of one image, or of one user."""

from provisioner import image_names, slot_names
from provisioner.expressions import list_literal, literal
from provisioner.model import MadeFor

# `docker_image` may have the prefix or not. Without it, `container_image` names a file or a directory.
_JOBS_IMAGE = (
    'TARGET.ContainerImage ?: ifThenElse(substr(TARGET.DockerImage, 0, 9) =?= "docker://",'
    ' TARGET.DockerImage, strcat("docker://", TARGET.DockerImage))'
)
START_IN_IMAGE = (
    f"identicalMember({_JOBS_IMAGE}, MY.{slot_names.JOB_IMAGES}) =?= true",
    "isUndefined(TARGET.ContainerTargetDir)",  # nothing can be mounted once the pilot runs
    "isUndefined(TARGET.ContainerServiceNames)",  # and no port of its node leads to it
)
IN_IMAGE = dict.fromkeys(slot_names.CONTAINERS, "false") | dict.fromkeys(
    ("HasContainer", "HasDockerURL", "HasDocker"), "true"
)
# An older image would run the job under another account.
START_AS_USER = (f"TARGET.User =?= MY.{slot_names.USER}", f"MY.{slot_names.AS_USER} =?= true")


def attributes(made_for: MadeFor) -> dict[str, str]:
    found = {}
    if name := image_names.parse(made_for.image):
        found[slot_names.JOB_IMAGES] = list_literal(name.spellings())
    if made_for.user:
        found[slot_names.USER] = literal(made_for.user)
    return found
